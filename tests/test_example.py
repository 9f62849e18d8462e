"""The example shop, run as its reader would run it."""

import os
import re
import signal
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.checkout import copy_checkout
from tests.support.databases import query, with_name
from tests.support.processes import Process, is_alive
from tests.support.selection import database_url
from tests.support.servers import free_port
from tests.support.tools import ROOT

EXAMPLE = ROOT / "example_project"


@pytest.fixture
def shop_database(database, tmp_path):
    """An empty database of this pass's kind."""
    if database == "sqlite":
        yield f"sqlite:///{tmp_path}/shop.sqlite3"
        return
    name = f"test_delayqueue_shop_{os.getpid()}"
    query(database_url(), f"CREATE DATABASE {name}")
    yield with_name(database_url(), name)
    query(database_url(), f"DROP DATABASE {name}")


@pytest.fixture
def start(shop_database, tmp_path):
    processes = []

    def start(*arguments, **variables):
        env = os.environ | {"DATABASE_URL": shop_database, "PYTHONPATH": str(ROOT)} | variables
        env["DJANGO_SETTINGS_MODULE"] = "config.settings"
        command = [sys.executable, *arguments]
        processes.append(Process(command, tmp_path / f"{len(processes)}.log", cwd=EXAMPLE, env=env))
        return processes[-1]

    yield start
    for process in processes:
        process.kill_all()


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
    assert "Told: 2. Orders to follow up by hand: none." in demo.log


def test_the_refunds(start):
    demo = start("-m", "demos.refunds")
    assert demo.wait(600) == 0, demo.log
    assert re.findall("Refund approved by (.*)", demo.log) == ["the shop's rules", "manager"]
    assert demo.log.count("Credit note mailed") == 2


@pytest.mark.once
@pytest.mark.spark
def test_the_pipeline(start):
    demo = start("-m", "demos.pipeline")
    assert demo.wait(600) == 0, demo.log
    assert "Offered 24 messages to 'vouchers'." in demo.log
    assert "Exported 24 messages" in demo.log
    assert "The customer has no address." in demo.log


@pytest.mark.once
def test_the_shops_migrations_are_complete(start):
    check = start("manage.py", "makemigrations", "--check", "--dry-run")
    assert check.wait() == 0, check.log


@pytest.mark.once
def test_run_sets_itself_up_in_a_fresh_checkout(start, tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    assert_tells_the_story(start(checkout / "example_project" / "run", PYTHONPATH=""))


@pytest.mark.once
def test_serve_runs_the_site_and_a_worker_until_interrupted(start):
    port = free_port()
    serve = start("-m", "demos.serve", "--port", port).wait_for_log("thank you", count=12)
    browser = build_opener(ProxyHandler({}))
    for path, text in [("orders/3/", b"A reminder is due at"), ("admin/", b"Log in")]:
        with browser.open(f"http://127.0.0.1:{port}/{path}") as page:
            assert text in page.read()

    second = start("-m", "demos.serve", "--port", port)
    assert second.wait() == 1
    assert "Choose another with --port" in second.log

    children = serve.descendants()
    serve.signal(signal.SIGINT)
    assert serve.wait() == 0
    assert children
    assert not any(map(is_alive, children))
