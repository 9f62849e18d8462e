"""What the demos share: the database, the shop's processes, and a customer's browser."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, build_opener

import django
from django.core.management import call_command
from django.db import connections

MANAGE = Path(__file__).resolve().parent.parent / "manage.py"
PATIENCE = 60


def free_port(wanted=0):
    with socket.create_server(("127.0.0.1", wanted)) as listener:
        return listener.getsockname()[1]


class Stage(ExitStack):
    """Sets Django up and migrates. On exit, stops the processes that it started.

    Without DATABASE_URL the database is a temporary one, unless `lasting`.
    """

    def __init__(self, port=0, lasting=False):
        super().__init__()
        self.port = free_port(port)
        self.url = f"http://127.0.0.1:{self.port}/"
        self.lasting = lasting
        self.processes = []

    def __enter__(self):
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shop-")))
        if not self.lasting:
            os.environ.setdefault("DATABASE_URL", f"sqlite:///{self.folder}/db.sqlite3")
        os.environ.update(
            DJANGO_SETTINGS_MODULE="config.settings",
            PYTHONUNBUFFERED="1",
            WAREHOUSE_URL=f"{self.url}warehouse/",
            no_proxy="127.0.0.1",
        )
        django.setup()
        self.callback(connections.close_all)
        call_command("migrate", verbosity=0)
        return self

    def start(self, *arguments, quiet=True):
        """Start Celery or a command of manage.py. If `quiet`, only a failure shows its output."""
        log = self.folder / f"{len(self.processes)}-{arguments[0]}.log"
        self.processes.append(self.enter_context(running(arguments, log if quiet else None)))
        return self.processes[-1]

    def start_site(self):
        self.start("runserver", "--noreload", f"127.0.0.1:{self.port}")
        self.wait_until(self._site_answers, "the site to start")

    def start_worker(self, quiet=True):
        return self.start("run_delayqueue_worker", quiet=quiet)

    def outlive(self, process):
        """Wait for this process to end, and go on without it."""
        self.processes.remove(process)
        self.wait_until(lambda: process.poll() is not None, "Ctrl-C", patience=math.inf)

    def wait_until(self, condition, what, patience=PATIENCE):
        deadline = time.monotonic() + patience
        while not condition():
            if ended := [each for each in self.processes if each.poll() is not None]:
                sys.exit(f"{ended[0].args[2]} ended while waiting for {what}.")
            if time.monotonic() > deadline:
                sys.exit(f"Waited {patience} s in vain for {what}.")
            time.sleep(0.05)

    def _site_answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def running(arguments, log):
    with ExitStack() as files:
        output = log and files.enter_context(log.open("w"))
        # A session of its own: Ctrl-C reaches only the demo, which then stops each process once.
        process = subprocess.Popen(
            [sys.executable, "-m" if arguments[0] == "celery" else MANAGE, *arguments],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    except (Exception, SystemExit):
        if log:
            print(f"--- {arguments[0]}\n{log.read_text()}", file=sys.stderr)
        raise
    finally:
        process.terminate()
        process.wait()


class Customer:
    """Uses the site over HTTP, as a browser does."""

    def __init__(self, site, email):
        self.site = site
        self.email = email
        self.cookies = CookieJar()
        self.browser = build_opener(HTTPCookieProcessor(self.cookies))

    def order(self, product):
        """Returns the number of the order."""
        order_page = self.post("/", product=product, email=self.email)
        return int(order_page.split("/")[-2])

    def pay(self, order):
        self.post(f"/orders/{order}/pay/")

    def post(self, path, **fields):
        """Submit a form, and return the address of the page that it leads to."""
        self.browser.open(self.site, timeout=PATIENCE).close()
        token = next(cookie.value for cookie in self.cookies if cookie.name == "csrftoken")
        form = urlencode({"csrfmiddlewaretoken": token, **fields}).encode()
        with self.browser.open(urljoin(self.site, path), form, timeout=PATIENCE) as response:
            return response.url
