"""A process that has to go costs its healthy handlers nothing, and claims go on."""

import signal

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.support.processes import is_alive
from tests.support.waiting import wait_until

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

HEALTHY = """
    def healthy(message):
        note(message)
        gate()
        note(message, "end")

    for delivery in ("at-least-once", "at-most-once"):
        Queue(delivery, delivery=delivery, keep=None, lease=3).handler(healthy)

    @Queue("async", keep=None, lease=3).handler
    async def wait(message):
        note(message)
        while not Path("gate").exists():
            await asyncio.sleep(0.01)
        note(message, "end")

    Queue("quick").handler(note)

    def hang(message):
        note(message)
        while message.attempt == 1 and message.payload == "hang":
            record(event="alive")
            if Path("wake").exists():
                break
            time.sleep(0.02)
"""
NEIGHBOURS = ("at-least-once", "at-most-once", "async")
GUEST = "from django.core.management import call_command; call_command('run_delayqueue_worker')"


def with_stuck(options):
    return f"{HEALTHY}\n    Queue('stuck', {options}, keep=None).handler(hang)"


def run_quick(project, key):
    messages.offer("quick", 0, key=key)
    return project.wait_for_records(key=key)[0]


def assert_nothing_lived_on(project, **facts):
    """No handler gave a sign of life after the start with these facts."""
    [start] = project.wait_for_records(event="start", **facts)
    records = project.records()
    assert {"event": "alive"} not in records[records.index(start) :]


@pytest.mark.once
@pytest.mark.parametrize("way", ["supervised", "alone", "call_command"])
def test_a_stuck_handler_cuts_off_no_other(project, declare, open_gate, way):
    timeout = "0.2" if way == "supervised" else "lambda message: 0.2"
    declare(with_stuck(f"timeout={timeout}, retry=Backoff(2, first=0), lease=3"))
    for name in NEIGHBOURS:
        messages.offer(name, 0, key=name)
    worker = project.start_script(GUEST) if way == "call_command" else project.worker("--grace", 0)
    [old] = {each["pid"] for each in project.wait_for_records(3)}

    messages.offer("stuck", "hang", key="stuck")
    worker.wait_for_log("ignored its timeout")

    assert run_quick(project, "meanwhile")["pid"] != old
    wait_until(messages.filter(pKey="stuck", failureCount=1).exists)
    assert len(project.records(key="stuck")) == 1

    open_gate()
    if way == "call_command":  # its process is not the worker's to end
        worker.wait_for_log("stopped.")
        assert len(project.records(key="stuck")) == 1
        open_gate("wake")
    assert_nothing_lived_on(project, key="stuck", attempt=2)
    wait_until(lambda: archive.succeeded().count() == 4)
    for name in NEIGHBOURS:
        assert [each["event"] for each in project.records(key=name)] == ["start", "end"]
    family = worker.descendants()
    assert worker.stop() == 0
    assert not any(map(is_alive, family))


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "following"),
    [
        ("concurrency=1", {"key": "next"}),
        ("groups=Groups(concurrency=1)", {"key": "next", "group": "g"}),
        ("delivery='at-most-once'", {"key": "first"}),
    ],
    ids=["concurrency", "group", "key"],
)
def test_a_stuck_handler_keeps_its_place_and_its_key(
    project, declare, open_gate, options, following
):
    declare(with_stuck(f"{options}, timeout=0.2, retry=Backoff(1)"))
    messages.offer("at-least-once", 0, key="healthy")
    messages.offer("stuck", "hang", key="first", group=following.get("group"))
    worker = project.worker()
    wait_until(archive.failed().exists)

    messages.offer("stuck", "quick", **following)
    run_quick(project, "meanwhile")
    open_gate()

    wait_until(lambda: archive.succeeded().filter(pKind__startswith="stuck").exists(), timeout=25)
    records = project.records()
    assert [each for each in records if each["event"] in ("alive", "start")][-1]["event"] == "start"
    assert worker.stop() == 0


@pytest.mark.once
@pytest.mark.parametrize(
    "options", ["concurrency=1", "groups=Groups(ordered=True)"], ids=["concurrency", "ordered"]
)
def test_a_place_is_kept_until_a_stopping_worker_has_gone(project, declare, options):
    slow_exit = """
    class Slow(middleware.Middleware):
        def worker_stopped(self):
            time.sleep(1.5)
    """
    source = "\n    from django_delayqueue import middleware" + slow_exit + with_stuck(options)
    declare(source, DELAYQUEUE={"MIDDLEWARE": ["app.queues.Slow"]})
    messages.offer("stuck", "hang", key="first", group="g" if "groups" in options else None)
    stopping = project.worker("--grace", 0)
    project.wait_for_records(key="first")
    project.worker().wait_until_started()

    assert stopping.stop() == 0

    assert_nothing_lived_on(project, key="first", attempt=2)


@pytest.mark.once
def test_handlers_get_time_to_clean_up_when_the_grace_is_over(project, declare):
    declare("""
        @Queue("plain").handler
        def handle(message):
            note(message)
            try:
                while True:
                    message.raise_if_interrupted()
                    time.sleep(0.01)
            except Interrupted:
                time.sleep(0.5)
                note(message, "cleaned")
                raise

        @Queue("async").handler
        async def wait(message):
            note(message)
            try:
                await asyncio.sleep(3600)
            finally:
                await asyncio.sleep(0.5)
                note(message, "cleaned")
    """)
    messages.offer("plain", 0)
    messages.offer("async", 0)
    worker = project.worker("--grace", 0)
    project.wait_for_records(2)

    assert worker.stop() == 0
    assert len(project.records(event="cleaned")) == 2
    assert list(messages.due().values_list("failureCount", flat=True)) == [0, 0]


@pytest.mark.once
def test_max_messages_does_not_wait_for_a_long_job_up_to_a_bound(project, declare, open_gate):
    declare("""
        from django_delayqueue.worker import health
        from django_delayqueue.worker.supervision import supervisor
        supervisor.MOST_OLD, health.HEARTBEAT_SECONDS = 1, 0.2

        @Queue("jobs", keep=None).handler
        def handle(message):
            note(message)
            gate(message.key)
    """)
    messages.offer_batch("jobs", [Offer(0, key=key) for key in "abc"])
    worker = project.worker("--max-messages", 1, "--grace", 0)
    worker.wait_for_log("it has taken 1 messages").wait_for_log("cannot be replaced")

    def health():
        return project.manage("delayqueue", "health", check=False).stderr

    wait_until(lambda: "1 older processes are still finishing their handlers" in health())
    assert [each["key"] for each in project.records()] == ["a", "b"]
    assert WorkerRecord.objects.filter(phase="handing over").count() == 2

    open_gate("a")
    assert len({each["pid"] for each in project.wait_for_records(3)}) == 3
    open_gate("b")
    open_gate("c")
    wait_until(lambda: archive.succeeded().filter(attemptCount=1).count() == 3)


@pytest.mark.once
def test_a_thread_that_a_handler_leaves_does_not_keep_an_old_process(project, declare):
    declare("""
        import threading
        from django_delayqueue.worker.supervision import stopping
        stopping.STRAY_THREADS = 0.2

        @Queue("jobs").handler
        def handle(message):
            threading.Thread(target=gate, name="stray", daemon=False).start()
    """)
    messages.offer_batch("jobs", map(Offer, range(2)))
    worker = project.worker("--burst", "--max-messages", 2)

    assert worker.wait() == 0
    assert "without waiting for the threads ['stray', 'stray']" in worker.log


@pytest.mark.once
@pytest.mark.parametrize("blocked", ["loop", "orm"])
def test_an_old_process_does_not_wait_for_coroutines_that_cannot_finish(project, declare, blocked):
    declare(f"""
        from asgiref.sync import sync_to_async
        from django_delayqueue.worker.supervision import watchdog
        watchdog.HELD_UP_PATIENCE = 0.5

        @Queue("stuck", timeout=0.2, retry=Backoff(1)).handler
        async def hang(message):
            Path("hanging").touch()
            gate() if {blocked == "loop"} else await sync_to_async(gate)()

        @Queue("victim", keep=None).handler
        async def wait(message):
            note(message)
            while not Path("hanging").exists():
                await asyncio.sleep(0.01)
            await Effect.objects.acount()
    """)
    messages.offer("victim", 0)
    project.worker()
    project.wait_for_records(1)
    messages.offer("stuck", 0)

    wait_until(archive.succeeded().exists)
    assert archive.succeeded().get().failureCount == 0


@pytest.mark.once
@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_call_that_cannot_be_cut_costs_its_message_no_failure(project, declare):
    declare("""
        from django.db import connection
        from django_delayqueue.worker import deadlines
        deadlines.HANDLERS_DEADLINE = deadlines.HOPELESS_AFTER = 0.5

        @Queue("jobs", keep=None).handler
        def handle(message):
            if message.attempt == 1:
                connection.get_new_connection = lambda parameters: gate("never opens")
            Effect.objects.count()
    """)
    messages.offer("jobs", 0)
    worker = project.worker("--burst")

    assert worker.wait() == 0
    assert "a call to the database is stuck" in worker.log
    assert archive.succeeded().get().failureCount == 0


@pytest.mark.once
def test_a_signal_stops_an_old_process_and_its_replacement(project, declare):
    declare(with_stuck("timeout=lambda message: 0.2"))
    messages.offer("at-least-once", 0, key="healthy")
    messages.offer("stuck", "hang")
    worker = project.worker("--grace", 0).wait_for_log("started on", 2)
    family = worker.descendants()

    worker.signal(signal.SIGTERM)

    assert worker.wait() == 0
    assert not any(map(is_alive, family))
    assert messages.get(pKey="healthy").lockUuid is None


@pytest.mark.once
def test_past_max_memory_a_process_hands_over(project, declare, open_gate):
    leak = """
    kept = []
    Queue("leaky").handler(lambda message: kept.append(b"x" * 250 * 2**20))
    """
    messages.offer("at-least-once", 0, key="healthy")
    worker = declare(HEALTHY + leak).worker("--max-memory", "0.25G", "--grace", 0)
    [old] = project.wait_for_records(1)

    messages.offer("leaky", 0)
    worker.wait_for_log("--max-memory is 256M. It has been running at-least-once, leaky.")

    assert run_quick(project, "meanwhile")["pid"] != old["pid"]
    open_gate()
    wait_until(lambda: not is_alive(old["pid"]))
    assert archive.succeeded().get().attemptCount == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("size", "says"), [("5M", "a process needs about"), ("500", "such as 500M or 2G")]
)
def test_a_memory_limit_that_cannot_work_is_refused(project, declare, size, says):
    worker = declare(HEALTHY).worker("--max-memory", size)

    assert worker.wait() != 0
    assert says in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.once
def test_a_message_that_kills_the_worker_is_found_in_a_few_rounds(project, declare):
    declare("""
        running = set()

        @Queue("jobs", lease=1, keep=None).handler
        async def handle(message):
            record(key=message.key, begins_a_round=not running)
            running.add(message.key)
            await asyncio.sleep(0.1)
            if message.key == "k10":
                os._exit(9)
            await asyncio.sleep(0.1)
            running.remove(message.key)
    """)
    messages.offer_batch("jobs", [Offer(0, key=f"k{n:02}") for n in range(31)])
    messages.update(lapseCount=2)
    project.worker("--processes", 1)

    wait_until(lambda: archive.count() == 31, timeout=120)
    assert archive.failed().get().pKey == "k10"
    assert len(project.records(begins_a_round=True)) <= 12
