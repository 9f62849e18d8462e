"""The example shop, run as its reader would run it."""

import os
import re
import signal
import sys
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from tests.support.checkout import copy_checkout
from tests.support.processes import Process, is_alive
from tests.support.servers import free_port
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "example_project"
DOUBLE_CLICKS = """
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4
from demos._stage import Customer, Stage

def click(path, **form):
    post = lambda _: Customer(stage.url, None).post(path, **form)
    (page,) = set(threads.map(post, range(3)))
    return page

with Stage() as stage, ThreadPoolExecutor(3) as threads:
    from django.contrib.auth.models import User
    from django.test import Client
    from refunds.models import RefundRequest
    from shop.models import Event

    stage.start_site()
    for _ in range(5):
        order = click("/", product="kettle", email="you@example.com", form_id=uuid4())
        click(f"{order}pay/")
        click(f"{order}refund/", reason="Dented")
    print(dict(Counter(event.text for event in Event.objects.all())))

    clerk, desks = User.objects.create(username="clerk", is_staff=True), []
    for _ in range(3):
        desks.append(Client(SERVER_NAME="127.0.0.1"))
        desks[-1].force_login(clerk)
    for page in (uuid4(), uuid4()):
        list(threads.map(lambda desk: desk.post("/refunds/take/", {"page": page}), desks))
    print("Taken:", RefundRequest.objects.owned_by("clerk").count())
"""


@pytest.fixture
def start(empty_database, tmp_path):
    processes = []

    def start(*arguments, **variables):
        env = os.environ | {"DATABASE_URL": empty_database, "PYTHONPATH": str(ROOT)} | variables
        env["DJANGO_SETTINGS_MODULE"] = "config.settings"
        command = [sys.executable, *arguments]
        processes.append(Process(command, tmp_path / f"{len(processes)}.log", cwd=EXAMPLE, env=env))
        return processes[-1]

    yield start
    for process in processes:
        process.kill_all()


def browser(site):
    """Returns a function that gets a page, or fills in its form, and returns where that leads."""
    opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def visit(path, **form):
        if form:
            form |= dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', visit(path)))
        with opener.open(site + path, urlencode(form).encode() or None) as page:
            return page.read().decode()

    return visit


def assert_tells_the_story(process):
    assert process.wait(600) == 0, process.log
    events = re.findall(r" s  Order (\d)  (.*)", process.log)
    calls = [
        "Warehouse answered 503 on attempt 1",
        "Warehouse answered 503 on attempt 2",
        "Warehouse accepted on attempt 3",
    ]
    paid = ["Placed", "Confirmation mailed", "Paid, and the reminder dropped", *calls]
    expected = {
        "1": [*paid, "Mailed to Leipzig in a digest of 2"],
        "2": [*paid, "Mailed to Leipzig in a digest of 2"],
        "3": [*paid, "Mailed to Hamburg in a digest of 1"],
        "4": ["Placed", "Confirmation mailed", "Reminder mailed"],
    }
    assert sorted(events) == sorted((order, text) for order in expected for text in expected[order])
    assert events.index(("1", calls[-1])) < events.index(("2", calls[0]))


def test_the_story(start):
    assert_tells_the_story(start("-m", "demos.story"))


def test_the_workflows(start):
    demo = start("-m", "demos.workflows")
    assert demo.wait(600) == 0, demo.log
    assert "Order 1  Samovar sold for €240.00" in demo.log
    assert "Order 2  Samovar released" in demo.log
    assert "Order 1  Delivery refunded" in demo.log
    assert "Told: 2. Orders to follow up by hand: none." in demo.log


def test_the_refunds(start):
    demo = start("-m", "demos.refunds")
    assert demo.wait(600) == 0, demo.log
    assert re.findall("Refund approved by (.*)", demo.log) == ["the shop's rules", "manager"]
    assert demo.log.count("Credit note mailed") == 2


@pytest.mark.once
def test_celery(start):
    demo = start("-m", "demos.celery")
    assert demo.wait(600) == 0, demo.log
    assert "rolled back: 0 wait." in demo.log
    assert "['Bremen'] is cancelled." in demo.log
    assert "is failed. ValueError: The parcel has no address." in demo.log


def test_both_halves_of_a_double_click_can_arrive_at_once(start):
    script = start("-c", DOUBLE_CLICKS)
    assert script.wait(600) == 0, script.log
    assert "{'Placed': 5, 'Paid, and the reminder dropped': 5, 'Refund requested': 5}" in script.log
    assert "Taken: 2" in script.log


@pytest.mark.once
@pytest.mark.spark
def test_the_pipeline(start):
    demo = start("-m", "demos.pipeline")
    assert demo.wait(600) == 0, demo.log
    assert "Offered 24 messages to 'vouchers'." in demo.log
    assert "The customer has no address." in demo.log
    assert "Cancelled 3 messages in 'vouchers'." in demo.log
    assert "1 new, 1 replaced, 20 unchanged, 0 refused.\nSkipped: 3 on a cancel list." in demo.log
    skipped = "Skipped: 22 finished, 2 among the dead letters."
    assert f"1 new, 0 replaced, 0 unchanged, 0 refused.\n{skipped}" in demo.log
    assert "23 welcome vouchers have gone to 23 customers." in demo.log
    assert "Exported 28 messages" in demo.log
    assert "threads needed" in demo.log


@pytest.mark.once
def test_the_shops_migrations_are_complete(start):
    check = start("manage.py", "makemigrations", "--check", "--dry-run")
    assert check.wait() == 0, check.log


@pytest.mark.once
def test_run_sets_itself_up_in_a_fresh_checkout(start, tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    assert_tells_the_story(start(checkout / "example_project" / "run", PYTHONPATH=""))


@pytest.mark.once
def test_serve_shows_charts_and_outlives_its_worker_until_interrupted(start):
    port = free_port()
    serve = start("-m", "demos.serve", "--port", port).wait_for_log("thank you", count=12)
    assert "_busy_day" not in serve.log  # in a traceback
    visit = browser(f"http://127.0.0.1:{port}/")
    assert "A reminder is due at" in visit("orders/3/")
    visit("admin/login/", username="admin", password=re.search(r"password (.+)\)", serve.log)[1])
    for span in ("hour", "day"):
        page = visit(f"admin/django_delayqueue/queuestate/?span={span}")
        assert page.count("<figure") == page.count('<svg role="group"') == 5  # none is empty

    os.kill(int(re.search(r"\[(\d+)\] Worker \S+ started", serve.log)[1]), signal.SIGTERM)
    serve.wait_for_log("The shop stays open")
    assert "Placed" in visit("", product="teapot", email="you@example.com")

    second = start("-m", "demos.serve", "--port", port)
    assert second.wait() == 1
    assert "Choose another with --port" in second.log

    children = serve.descendants()
    serve.signal(signal.SIGINT)
    assert serve.wait() == 0
    assert children
    assert not any(map(is_alive, children))
