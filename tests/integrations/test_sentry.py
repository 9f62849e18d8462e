"""With the real SDK with logged errors as events, and a transport that keeps what it is sent."""

import json
from collections import Counter

import pytest
import sentry_sdk

from tests.task_backend.framework import PACKAGE, backend

pytestmark = pytest.mark.once

QUEUES = """
import datetime, json, logging, os, time
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from django_delayqueue import *

class Transport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            sent = item.payload.json
            if item.type in ("event", "check_in"):
                record(**{"sent": item.type, **sent})
            elif item.type == "transaction":  # version 2
                top = {**sent["contexts"]["trace"], "description": sent["transaction"]}
                for span in [top, *sent["spans"]]:
                    note_span(span, span["op"], span.get("description"), span.get("data", {}))
            elif item.type == "span":
                for span in sent["items"]:
                    data = {name: each["value"] for name, each in span["attributes"].items()}
                    note_span(span, data.get("sentry.op"), span["name"], data)

def note_span(span, op, name, data):
    record(op=op, name=name, data=data, trace=span["trace_id"], id=span["span_id"],
           parent=span.get("parent_span_id"), is_ok=span.get("status") in ("ok", None))

sentry_sdk.init(
    "http://key@127.0.0.1:9/1",
    transport=Transport,
    traces_sample_rate=1.0,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    **json.loads(os.environ.get("SENTRY_OPTIONS", "{}")),
)

jobs = Queue("jobs", retry=Backoff(max_attempts=2, first=0))
batches = Queue("batches", retry=Backoff(max_attempts=1))
stuck = Queue("stuck", timeout=0.5, retry=Backoff(max_attempts=1))
batches.handler(batch=5)(lambda messages: [1 / each.payload for each in messages])
stuck.handler(lambda message: time.sleep(600))

@jobs.handler
def handle(message):
    sentry_sdk.set_tag(f"set by {message.key}", "yes")
    logging.getLogger("shop").warning("Working on %s.", message.key)
    if message.payload == "later":
        raise Retry(600)
    if message.payload == "reject":
        return message.reject(delay=100_000)
    message.step("divide", lambda: 1 / message.payload)
"""
TASKS = f"""
from {PACKAGE} import task

@task
def broken():
    raise KeyError("id")
"""


def settings(*names):
    paths = [f"django_delayqueue.integrations.sentry.{name}" for name in names]
    return {"DELAYQUEUE": {"MIDDLEWARE": paths}, "TASKS": {"default": backend()}}


def test_each_failure_is_one_event_in_a_scope_of_its_own(project):
    project.add_file("app/tasks.py", TASKS)
    project.write(QUEUES, **settings("SentryMiddleware")).script("""
        from app.queues import *
        from app.tasks import broken
        for key, payload in [("fine", 1), ("bad", 0), ("later", "later"), ("garbled", 1)]:
            jobs.offer(payload, key=key)
        jobs.messages.filter(pKey="garbled").update(payload=b"{")
        batches.offer_batch([Offer(1), Offer(0, key="rotten")])
        broken.enqueue()
        stuck.offer(1, key="hung", delay=1)
    """)

    worker = project.worker("--threads", 1)
    worker.wait_for_log("is a dead letter", count=5).wait_for_log("started", count=2).stop()

    events = project.records(sent="event")
    failures = Counter(
        (
            event["exception"]["values"][-1]["type"],
            event["tags"].get("delayqueue.task") or event["tags"]["delayqueue.key"],
            event["tags"]["delayqueue.attempt"],
            event["tags"]["delayqueue.will_retry"],
        )
        for event in events
    )
    assert failures == {
        ("ZeroDivisionError", "bad", "1", "true"): 1,
        ("ZeroDivisionError", "bad", "2", "false"): 1,
        ("InvalidPayload", "garbled", "1", "false"): 1,
        ("ZeroDivisionError", "rotten", "2", "false"): 1,
        ("KeyError", "app.tasks.broken", "1", "false"): 1,
        ("HandlerTimeout", "hung", "1", "false"): 1,
    }
    assert len({event["contexts"]["trace"]["trace_id"] for event in events}) == len(events)
    for event in events:
        is_bad = event["tags"]["delayqueue.key"] == "bad"
        crumbs = [each.get("message", "") for each in event["breadcrumbs"]["values"]]
        assert [tag for tag in event["tags"] if tag.startswith("set")] == ["set by bad"] * is_bad
        assert [each for each in crumbs if "Working" in each] == ["Working on bad."] * is_bad


def test_a_run_continues_the_trace_of_its_offer(project):
    project.write(QUEUES, **settings("SentryMiddleware")).script("""
        from app.queues import *
        with getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)(name="view"):
            for payload in (1, 0, "later"):
                jobs.offer(payload, key=str(payload))
        sentry_sdk.flush()
    """)

    project.manage("run_delayqueue_worker", "--burst")

    sent, runs = (
        {span["data"]["messaging.message.id"]: span for span in project.records(op=op, name="jobs")}
        for op in ("queue.publish", "queue.process")
    )
    assert {key: (run["trace"], run["parent"]) for key, run in runs.items()} == {
        key: (span["trace"], span["id"]) for key, span in sent.items()
    }
    assert [runs[key]["is_ok"] for key in ("1", "0", "later")] == [True, False, True]
    assert runs["0"]["data"]["messaging.message.retry.count"] == 1
    assert runs["0"]["data"]["messaging.destination.name"] == "jobs"
    assert runs["1"]["data"]["messaging.message.receive.latency"] > 0
    assert runs["1"]["id"] in [step["parent"] for step in project.records(name="step divide")]


def test_a_tick_has_one_check_in_that_ends_with_its_last_attempt(project):
    project.write(QUEUES, **settings("CheckInMiddleware")).script("""
        from app.queues import *
        from django_delayqueue.testing import drain
        jobs.cron("Night report", "@daily", tz="Europe/Berlin", payload=1)
        jobs.every("bad", 86_400, payload=0)
        jobs.daily("twice", [datetime.time(8), datetime.time(20)], payload=1)
        jobs.daily("uneven", [datetime.time(8), datetime.time(17, 30)], payload=1)
        jobs.cron("offset", "@daily", tz=datetime.timezone(datetime.timedelta(hours=2)), payload=1)
        jobs.every("rejected", 86_400, payload="reject")
        jobs.offer(1)
        import time_machine
        with time_machine.travel("2030-01-01 12:00+00:00"):
            drain(jobs, until=86_400, raise_errors=False)
    """)

    monitors = {}
    for each in project.records(sent="check_in"):
        _, runs = monitors.setdefault(each["monitor_slug"][:17], (each["monitor_config"], {}))
        assert each["monitor_config"].pop("max_runtime") == 7 * 24 * 60
        runs.setdefault(each["check_in_id"], []).append(each["status"])
    assert {slug: (config, [*runs.values()]) for slug, (config, runs) in monitors.items()} == {
        "jobs-night-report": (
            {"schedule": {"type": "crontab", "value": "0 0 * * *"}, "timezone": "Europe/Berlin"},
            [["in_progress", "ok"]],
        ),
        "jobs-bad": (
            {"schedule": {"type": "interval", "value": 1440, "unit": "minute"}},
            [["in_progress", "in_progress", "error"]],
        ),
        "jobs-rejected": (
            {"schedule": {"type": "interval", "value": 1440, "unit": "minute"}},
            [["in_progress"]],
        ),
        "jobs-twice": (
            {"schedule": {"type": "crontab", "value": "0 8,20 * * *"}, "timezone": "UTC"},
            [["in_progress", "ok"]] * 2,
        ),
    }


def test_the_settings_of_the_sdk_hold(project):
    options = {"include_local_variables": False, "include_source_context": False}
    if not sentry_sdk.VERSION.startswith("2."):
        options = {"data_collection": {"stack_frame_variables": False, "frame_context_lines": 0}}
    options |= {"max_value_length": 200, "ignore_errors": ["KeyError"]}
    project.env["SENTRY_OPTIONS"] = json.dumps(options)
    project.write(QUEUES, **settings("SentryMiddleware")).script("""
        from app.queues import *
        from django_delayqueue.testing import drain

        @(cards := Queue("cards", retry=Backoff(max_attempts=1))).handler
        def charge(message):
            card = message.payload
            raise ValueError("x" * 500) if card else KeyError()

        cards.offer_batch([Offer("card-of-ada"), Offer(None)])
        drain(cards, raise_errors=False)
    """)

    [event] = project.records(sent="event")
    [error] = event["exception"]["values"]
    assert (error["type"], len(error["value"])) == ("ValueError", 200)
    assert not any(f.get("vars") or f.get("pre_context") for f in error["stacktrace"]["frames"])
    assert "card-of-ada" not in json.dumps(event)


def test_temporary_queues_share_a_name(project):
    project.write(QUEUES, **settings("SentryMiddleware")).script("""
        import uuid
        from app.queues import *
        with getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)(name="view"):
            for _ in range(3):
                Queue.named(f"answers/{uuid.uuid4()}").offer(1)
        sentry_sdk.flush()
    """)

    spans = project.records(op="queue.publish")
    names = [(span["name"], span["data"]["messaging.destination.name"]) for span in spans]
    assert names == [("answers/{id}", "answers/{id}")] * 3


NIGHTLY = """
from app.queues import *
from django_delayqueue.models import DelayedMessage, ScheduleState
from django_delayqueue.testing import drain
import time_machine

nightly = Queue("nightly", timeout=7200, retry=Backoff(cap=600))
nightly.handler(lambda message: message.sleep("rest", 6 * 3600))
nightly.daily("report", datetime.time(13), tz="UTC", payload=1)
with time_machine.travel("2030-01-01 12:00+00:00", tick=False):
    drain(nightly, until=40_000)
DelayedMessage.objects.all().delete()
ScheduleState.objects.all().delete()
"""


def test_deployments_have_their_own_check_ins_with_time_to_finish(project):
    project.write(QUEUES, **settings("CheckInMiddleware"))
    for environment in ("staging", "production"):
        project.env["SENTRY_OPTIONS"] = json.dumps({"environment": environment})
        project.script(NIGHTLY)

    runs = {}
    for each in project.records(sent="check_in"):
        sent = each["status"], each["monitor_config"]["max_runtime"]
        runs.setdefault(each["check_in_id"], []).append(sent)
    running, asleep = ("in_progress", 120 + 10 + 30), ("in_progress", 7 * 24 * 60)
    assert [*runs.values()] == [[running, asleep, running, ("ok", 160)]] * 2
