"""Workflows, cancelling and soft timeouts, through the real command."""

import pytest

from django_delayqueue import Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage, Permit
from tests.steps.helpers import stored
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

PRELUDE = """
    import asyncio, os, pathlib, time
    from django_delayqueue import *
    from tests.support.waiting import wait_until
    from tests.testapp.models import Effect

    def wait_for_the_gate():
        wait_until(pathlib.Path("gate").exists)

    def heed(message):
        record(event="start", pid=os.getpid())
        try:
            wait_until(message.raise_if_interrupted)
        except Interrupted as interruption:
            record(event=interruption.cause)
            raise
"""


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_two_workers_run_a_workflow_with_an_event_and_children(project, delivery):
    project.write(f"""{PRELUDE}
    flows, kids = Queue("flows", delivery={delivery!r}), Queue("kids")
    kids.handler(lambda message: message.payload)

    @flows.handler
    def handle(message):
        message.step("first", record, event="first")
        message.sleep("pause", 0.05)
        count = message.receive_event("count")
        numbers = message.gather("all", map(kids.child, range(count)))
        message.step("last", record, event="last", in_order=numbers == list(range(count)))
    """)
    workers = [project.worker(), project.worker()]
    messages.offer("flows", None, key="k")
    wait_until(messages.blocked().exists)

    assert messages.send_event("flows", "k", "count", 3000)

    wait_until(lambda: not messages.exists())
    assert [worker.stop() for worker in workers] == [0, 0]
    assert project.records() == [{"event": "first"}, {"event": "last", "in_order": True}]
    assert stored() == 0


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_an_open_transaction_that_sent_an_event_holds_up_no_other_coroutine(project, sessions):
    project.write(f"""{PRELUDE}
    @Queue("flows").handler
    async def handle(message):
        record(event="start")
        while not pathlib.Path("gate").exists():
            await asyncio.sleep(0.01)
        await message.astep("first", record, event="first", key=message.key)
        await message.astep("second", record, event="second", key=message.key)
    """)
    messages.offer("flows", None, key="locked")
    project.worker()
    project.wait_for_records(1)
    (view := sessions[0]).begin()
    view(messages.send_event, "flows", "locked", "note")
    project.add_file("gate", "")
    project.wait_for_records(event="first")

    messages.offer("flows", None, key="other")

    assert project.wait_for_records(event="second") == [{"event": "second", "key": "other"}]
    view.end(commits=True)
    wait_until(lambda: not messages.exists())
    assert len(project.records(key="locked")) == 2


def test_a_killed_worker_repeats_only_the_step_that_was_running(project):
    project.write(f"""{PRELUDE}
    @Queue("flows", lease=1).handler
    def handle(message):
        message.step("first", record, event="first")
        message.step("second", lambda: (record(event="second"), wait_for_the_gate()))
    """)
    messages.offer("flows", None)
    doomed = project.worker()
    project.wait_for_records(2)
    doomed.kill_all()
    project.add_file("gate", "")
    project.worker()

    wait_until(lambda: not messages.exists())
    assert [each["event"] for each in project.records()] == ["first", "second", "second"]


def test_a_cancelled_coroutine_stops_but_a_replaced_one_runs_on(project):
    project.write(f"""{PRELUDE}
    @Queue("flows").handler
    async def handle(message):
        record(event="start")
        try:
            while not pathlib.Path("gate").exists():
                await asyncio.sleep(0.01)
            record(event="end", key=message.key)
        except asyncio.CancelledError:
            record(event="cancelled", key=message.key)
            raise
    """)
    messages.offer("flows", None, key="doomed"), messages.offer("flows", None, key="replaced")
    worker = project.worker()
    project.wait_for_records(2)

    messages.offer("flows", None, key="replaced", delay=99)
    assert messages.cancel("flows", "doomed")

    project.wait_for_records(event="cancelled")
    project.add_file("gate", "")
    ends = [(each["event"], each["key"]) for each in project.wait_for_records(4)[2:]]
    assert ends == [("cancelled", "doomed"), ("end", "replaced")]
    assert worker.stop() == 0
    assert archive.get().outcome == "cancelled"


@pytest.mark.parametrize(("action", "cause"), [("cancel", "cancelled"), ("drop", "lost")])
def test_a_thread_hears_and_keeps_its_place_until_it_returns(project, action, cause):
    project.write(f"""{PRELUDE}
    @Queue("flows", concurrency=1).handler
    def handle(message):
        try:
            heed(message)
        finally:
            wait_for_the_gate()
    """)
    messages.offer("flows", None, key="k")
    project.worker()
    project.wait_for_records(1)

    assert getattr(Queue("flows"), action)("k")

    project.wait_for_records(event=cause)
    assert Permit.objects.count() == 1
    project.add_file("gate", "")
    wait_until(lambda: not Permit.objects.exists())
    assert not archive.failed().exists()


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_cancelling_a_parent_stops_a_running_exactly_once_child_and_rolls_it_back(project):
    project.write(f"""{PRELUDE}
    flows, kids = Queue("flows"), Queue("kids", delivery="exactly-once")
    flows.handler(lambda message: message.gather("all", [kids.child(None)]))

    @kids.handler
    def handle(message):
        message.step("write", lambda: Effect.objects.create(key="child").pk)
        heed(message)
    """)
    messages.offer("flows", None, key="k")
    worker = project.worker()
    project.wait_for_records(1)

    assert messages.cancel("flows", "k")

    project.wait_for_records(event="cancelled")
    assert worker.stop() == 0
    assert [row.outcome for row in archive.all()] == ["cancelled"] * 2
    assert not Effect.objects.exists()


@pytest.mark.only_on("postgresql")
@pytest.mark.pgbouncer
def test_a_cancel_is_heard_through_pgbouncer(project):
    project.write(f"{PRELUDE}\n    Queue('flows').handler(heed)")
    messages.offer("flows", None, key="k")
    with PgBouncer(project.url) as bouncer:
        worker = project.worker(env={"DATABASE_URL": bouncer.url})
        project.wait_for_records(1)
        assert messages.cancel("flows", "k")
        project.wait_for_records(event="cancelled")
        assert worker.stop() == 0


def test_a_handler_that_heeds_its_timeout_costs_no_process(project):
    project.write(f"""{PRELUDE}
    Queue("flows", timeout=0.2, retry=Backoff(max_attempts=2, first=0.01)).handler(heed)
    """)
    messages.offer("flows", None)
    worker = project.worker()

    letter = wait_until(archive.first)

    assert letter.errorSummary == "HandlerTimeout: The handler ran past its timeout of 0.2 s."
    assert [each["event"] for each in project.records()] == ["start", "timeout"] * 2
    assert len({each["pid"] for each in project.records(event="start")}) == 1
    assert "replaced" not in worker.log


def test_a_stopping_worker_gives_a_handler_back_at_its_next_step(project):
    project.write(f"""{PRELUDE}
    @Queue("flows").handler
    def handle(message):
        wanted_back = lambda: message._lease.is_wanted_back
        message.step("first", lambda: (record(event="first"), wait_until(wanted_back)))
        message.step("second", record, event="second")
    """)
    messages.offer("flows", None)
    worker = project.worker()
    project.wait_for_records(1)

    assert worker.stop() == 0

    assert (len(project.records()), messages.due().get().failureCount) == (1, 0)
    assert project.worker("--burst").wait() == 0
    assert [each["event"] for each in project.records()] == ["first", "second"]
