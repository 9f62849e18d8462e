"""Isolated queues: each handler has a process to itself, and its troubles stay there."""

import os
import signal

import django
import pytest

from django_delayqueue import Offer, Queue
from django_delayqueue.exceptions import InvalidArgument
from django_delayqueue.models import ArchivedMessage, DelayedMessage, QueueMetric, WorkerRecord
from tests.support.processes import is_alive
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

MISBEHAVING = """
    import ctypes, re, resource, subprocess
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kept = []

    def act(message):
        how = message.payload
        helper = subprocess.Popen(["sleep", "900"]).pid if how in ("spin", "wait") else None
        record(event="start", key=message.key, pid=os.getpid(), helper=helper)
        if how == "spin":
            re.match("(a+)+$", "a" * 99 + "b")  # in C, with the GIL
        elif how == "wait":
            gate()
        elif how == "abort":
            os.abort()
        elif how == "oom":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "exit":
            os._exit(3)
        elif how == "raise":
            raise KeyError(lambda: "cannot be pickled")
        elif how == "leak":
            kept.append(b"x" * 250 * 2**20)
            time.sleep(0.1)
        elif how == "busy":
            ctypes.PyDLL(None).sleep(3)
        while how == "listen":
            message.raise_if_interrupted()
            time.sleep(0.01)
        return how
"""


def isolated(options="", more=""):
    queue = f"jobs = Queue('jobs', isolated=True, keep=None, retry=Backoff(1), {options})"
    return f"{MISBEHAVING}\n    {queue}\n    jobs.handler(act)\n{more}"


def offer(*keys):
    messages.offer_batch("jobs", [Offer(key.rstrip("0123456789"), key=key) for key in keys])


def endings():
    return {row.pKey: (row.outcome, row.attemptCount, row.failureCount) for row in archive.all()}


def error_of(key):
    return archive.get(pKey=key).lastError


def are_gone(*records):
    return not any(is_alive(pid) for each in records for pid in (each["pid"], each["helper"]))


@pytest.mark.once
@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once"])
def test_a_kill_or_a_crash_is_that_messages_failure_alone(project, declare, open_gate, delivery):
    hook = "    jobs.on_failure(lambda m, error: record(hook=m.payload, type=type(error).__name__))"
    timeout = "lambda message: 0.2 if message.payload in ('spin', 'listen') else None"
    declare(isolated(f"delivery={delivery!r}, timeout={timeout}, lease=3", hook))
    offer("wait")
    worker = project.worker("--isolated", 2)
    project.wait_for_records(key="wait")

    offer("abort", "fine1", "listen", "raise", "spin")
    wait_until(lambda: archive.count() == 5)
    assert are_gone(*project.records(key="spin"))
    open_gate()
    wait_until(lambda: archive.count() == 6)

    assert endings() == {
        **dict.fromkeys(["wait", "fine1"], ("succeeded", 1, 0)),
        **dict.fromkeys(["abort", "listen", "raise", "spin"], ("failed", 1, 1)),
    }
    assert archive.get(pKey="fine1").result == "fine"
    assert "was killed by SIGABRT" in archive.get(pKey="abort").errorSummary
    assert "timeout of 0.2 s" in error_of("spin")
    assert "SIGKILL" in error_of("spin")
    assert "timeout of 0.2 s" in error_of("listen")
    assert "in act" in error_of("raise")
    assert len({project.records(key=key)[0]["pid"] for key in ("fine1", "listen", "spin")}) == 1
    assert worker.stop() == 0
    assert {each["hook"]: each["type"] for each in project.records() if "hook" in each} == {
        "abort": "HandlerCrashed",
        "listen": "HandlerTimeout",
        "raise": "KeyError",
        "spin": "HandlerTimeout",
    }
    assert "will be replaced" not in worker.log


def test_exactly_once_commits_with_the_ack_and_rolls_back_at_a_crash(project, declare):
    declare(f"""{MISBEHAVING}
    @Queue("jobs", isolated=True, delivery="exactly-once", keep=None, retry=Backoff(1)).handler
    def handle(message):
        Effect.objects.create(key=message.key)
        return act(message)
    """)
    offer("fine", "oom")

    assert project.worker("--burst", "--isolated", 1).wait() == 0
    assert endings() == {"fine": ("succeeded", 1, 0), "oom": ("failed", 1, 1)}
    assert "was killed by SIGKILL" in error_of("oom")
    assert [effect.key for effect in Effect.objects.all()] == ["fine"]


@pytest.mark.once
def test_a_crash_in_a_batch_fails_only_the_message_that_causes_it(project, declare):
    declare(f"""{MISBEHAVING}
    jobs = Queue("jobs", isolated=True, keep=None, retry=Backoff(1))
    jobs.handler(batch=5)(lambda batch: list(map(act, batch)))
    """)
    offer("a1", "exit", "z1")
    script = "from django.core.management import call_command as call\n"
    project.script(script + "call('run_delayqueue_worker', burst=True, isolated=1)")

    assert endings() == {
        "a1": ("succeeded", 2, 0),
        "exit": ("failed", 2, 1),
        "z1": ("succeeded", 2, 0),
    }
    assert "exited with status 3" in error_of("exit")


@pytest.mark.once
def test_a_cancel_interrupts_and_then_kills(project, declare):
    offer("listen", "spin")
    declare(isolated()).worker("--isolated", 2)
    project.wait_for_records(2)
    [listening], [spinning] = project.records(key="listen"), project.records(key="spin")

    messages.all().cancel(force=True)

    wait_until(lambda: are_gone(spinning))
    offer("spin")  # whose key must be free again
    assert project.wait_for_records(2, key="spin")[1]["pid"] != spinning["pid"]
    assert is_alive(listening["pid"])
    assert {row.outcome for row in archive.all()} == {"cancelled"}


@pytest.mark.once
def test_healthy_c_code_keeps_its_lease_and_a_leak_costs_only_its_process(project, declare):
    offer("busy", "leak", "next")
    worker = declare(isolated("lease=2")).worker("--burst", "--isolated", 1, "--max-memory", "256M")

    assert worker.wait() == 0
    assert set(endings().values()) == {("succeeded", 1, 0)}
    busy, leak, following = (each["pid"] for each in project.records())
    assert busy == leak != following
    assert "--max-memory is 256M. It has been running jobs." in worker.log


@pytest.mark.once
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_end_of_the_worker_leaves_no_process(project, declare, how):
    offer("spin", "wait")
    worker = declare(isolated()).worker("--isolated", 2, "--grace", 0)
    project.wait_for_records(2)
    family = worker.descendants()

    os.killpg(worker.pid, how) if how == signal.SIGTERM else worker.signal(how)

    assert worker.wait() == (0 if how == signal.SIGTERM else -how)
    wait_until(lambda: not any(map(is_alive, family)))
    assert list(messages.values_list("failureCount", flat=True)) == [0, 0]
    assert messages.due().count() == (2 if how == signal.SIGTERM else 0)


@pytest.mark.once
def test_steps_middleware_hooks_and_metrics_work_as_elsewhere(project, declare):
    declare(
        """
        from django_delayqueue import middleware
        from contextlib import contextmanager

        class Noting(middleware.Middleware):
            @contextmanager
            def around_run(self, messages):
                record(around=os.getpid())
                yield

        squares = Queue("squares", isolated=True)
        flows = Queue("flows", isolated=True, keep=None)

        @squares.handler
        async def square(message):
            await Effect.objects.acreate(key=message.key)
            return message.payload**2

        @flows.handler
        def flow(message):
            message.step("first", lambda: record(step=os.getpid()))
            return sum(message.gather("squares", [squares.child(n) for n in (2, 3)]))

        flows.on_success(lambda message, result: record(hook=result))
        """,
        DELAYQUEUE={"MIDDLEWARE": ["app.queues.Noting"]},
    )
    messages.offer("flows", 0, key="flow")
    worker = project.worker("--burst", "--isolated", 1)

    assert worker.wait() == 0
    assert archive.get(pKey="flow").result == 13
    assert project.records(hook=13)
    [pid] = [each["step"] for each in project.records() if "step" in each]
    assert pid != worker.pid
    assert project.records(around=pid) == [{"around": pid}] * 4
    assert QueueMetric.objects.filter(queue="flows", succeeded=1, postponed=1).exists()


@pytest.mark.once
@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_an_exactly_once_handlers_progress_is_seen(project, declare):
    declare("""
        @Queue("jobs", isolated=True, delivery="exactly-once").handler
        def handle(message):
            message.progress(1, 2)
            gate()
    """)
    offer("slow")
    project.worker("--isolated", 1)

    wait_until(lambda: messages.get().progress == {"done": 1, "total": 2})


@pytest.mark.once
def test_a_task_queue_can_be_isolated(project, declare):
    backend = {"BACKEND": "django_delayqueue.task_backend.DelayQueueBackend"}
    declare("", TASKS={"default": backend | {"OPTIONS": {"isolated": True}}})
    project.add_file(
        "app/tasks.py",
        f"""
        import os
        from {"django.tasks" if django.VERSION >= (6, 0) else "django_tasks"} import task

        @task
        def work(crashes):
            return os._exit(5) if crashes else os.getpid()
        """,
    )
    project.script("from app.tasks import work; work.enqueue(True); work.enqueue(False)")
    worker = project.worker("--burst", "--isolated", 1)

    assert worker.wait() == 0
    assert "exited with status 5" in archive.failed().get().lastError
    assert archive.succeeded().get().result not in (None, worker.pid)


@pytest.mark.once
def test_health_says_when_no_process_can_start(project, declare):
    source = """
        from django_delayqueue.worker import health
        health.HEARTBEAT_SECONDS = health.SHORTEST_STALL = 0.2

        if "DELAYQUEUE_CHILD" in os.environ:
            os._exit(7)
        Queue("jobs", isolated=True, lease=1).handler(note)
    """
    offer("waiting")
    worker = declare(source).worker("--isolated", 1)

    wait_until(lambda: any("status 7" in str(each.stalls) for each in WorkerRecord.objects.all()))
    assert WorkerRecord.objects.get().isolated == 0
    assert worker.stop() == 0
    assert project.worker("--burst", "--isolated", 1).wait() == 1
    assert messages.due().get().attemptCount == 0


@pytest.mark.once
def test_a_busy_plain_queue_does_not_use_up_every_process_first(project, declare):
    messages.offer_batch("plain", map(Offer, range(2000)))
    offer("fine")
    source = isolated(more="    Queue('plain').handler(lambda message: None)")
    declare(source).worker("--isolated", 1, "--max-messages", 10)

    wait_until(archive.succeeded().exists)
    assert messages.exists()


@pytest.mark.once
def test_reload_sees_what_a_handler_imports_as_it_runs(project, declare):
    project.add_file("lazy.py", "VERSION = 1")
    declare("""
        @Queue("jobs", isolated=True).handler
        def handle(message):
            import lazy
            record(version=lazy.VERSION)
    """)
    offer("first")
    worker = project.worker("--isolated", 1, "--reload")
    project.wait_for_records(version=1)

    project.add_file("lazy.py", "VERSION = 22")
    worker.wait_for_log("started on", 2)
    offer("second")

    assert project.wait_for_records(version=22)


@pytest.mark.once
def test_the_option_takes_a_boolean():
    with pytest.raises(InvalidArgument, match="--isolated"):
        Queue("jobs", isolated=4)


@pytest.mark.once
@pytest.mark.parametrize(
    ("delivery", "handler"), [("at-most-once", "handle"), ("at-least-once", "ahandle")]
)
def test_a_crash_undoes_no_earlier_tenants_batch(project, declare, delivery, handler):
    source = f"""{MISBEHAVING}
    from contextlib import nullcontext
    from asgiref.sync import sync_to_async
    from django.db import connection

    class Tenants(Middleware):
        def around_run(self, messages):
            return nullcontext()

    def handle(batch):
        connection.cursor().execute("CREATE TEMPORARY TABLE scratch (n integer)")
        return list(map(act, batch))

    async def ahandle(batch):
        return await sync_to_async(handle)(batch)

    jobs = Queue("jobs", isolated=True, keep=None, retry=Backoff(1), delivery={delivery!r})
    jobs.handler(batch=5)({handler})
    """
    declare(source, DELAYQUEUE={"MIDDLEWARE": ["app.queues.Tenants"]})
    offer("a1", "raise", "exit")
    for order, key in enumerate(["a1", "raise", "exit"]):
        messages.filter(pKey=key).update(context={"tenant": key})
        messages.filter(pKey=key).prioritize(-order)

    assert project.worker("--burst", "--isolated", 1).wait() == 0

    assert endings() == {
        "a1": ("succeeded", 1, 0),
        "raise": ("failed", 1, 1),
        "exit": ("failed", 1, 1),
    }
    assert "KeyError" in error_of("raise")
    assert [each["key"] for each in project.records()] == ["a1", "raise", "exit"]
