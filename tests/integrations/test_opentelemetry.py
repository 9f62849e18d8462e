"""With the real SDK. It can be set up only once in a process, so each test has a project."""

import pytest

pytestmark = pytest.mark.once

QUEUES = """
import time
from opentelemetry import baggage, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from django_delayqueue import *

class Exporter(InMemorySpanExporter):
    def export(self, spans):
        for span in spans:
            record(
                span=span.name, id=span.context.span_id, kind=span.kind.name,
                parent=span.parent and span.parent.span_id, status=span.status.status_code.name,
                links=[link.context.span_id for link in span.links],
                attributes=dict(span.attributes), events=[event.name for event in span.events],
            )
        return super().export(spans)

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(Exporter(), schedule_delay_millis=600_000))
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))

jobs, batches = Queue("jobs", retry=Backoff(first=3600)), Queue("batches")
stuck = Queue("stuck", timeout=0.5, retry=Backoff(first=3600))
batches.handler(batch=5)(lambda messages: None)
stuck.handler(lambda message: time.sleep(600))

@jobs.handler
def handle(message):
    if message.payload == "later":
        raise Retry(600)
    record(baggage=baggage.get_baggage("tenant"))
    message.step("divide", lambda: 1 / message.payload)
"""
MIDDLEWARE = {"MIDDLEWARE": ["django_delayqueue.integrations.opentelemetry.TracingMiddleware"]}


def test_spans_follow_the_conventions_and_outlive_a_replaced_process(project):
    project.write(QUEUES, DELAYQUEUE=MIDDLEWARE).script("""
        from opentelemetry import context
        from app.queues import *
        context.attach(baggage.set_baggage("tenant", "a"))
        with trace.get_tracer("view").start_as_current_span("view"):
            for payload in (1, 0, "later"):
                jobs.offer(payload, key=str(payload))
            batches.offer_batch([Offer(1), Offer(2)])
            batches.offer(3)
            stuck.offer(1)
    """)

    project.manage("run_delayqueue_worker", "--burst")

    def spans(name):
        found = project.records(span=name)
        return {each["attributes"].get("messaging.message.id", "batch"): each for each in found}

    sent, runs, [view] = spans("send jobs"), spans("process jobs"), project.records(span="view")
    assert (sent["1"]["kind"], sent["1"]["parent"]) == ("PRODUCER", view["id"])
    assert (runs["1"]["kind"], runs["1"]["parent"]) == ("CONSUMER", None)
    assert {key: run["links"] for key, run in runs.items()} == {k: [sent[k]["id"]] for k in sent}
    assert runs["1"]["attributes"] == {
        "messaging.system": "django_delayqueue",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "jobs",
        "messaging.message.id": "1",
        "messaging.django_delayqueue.attempt": 1,
    }
    assert [runs[key]["status"] for key in ("1", "0", "later")] == ["UNSET", "ERROR", "UNSET"]
    assert runs["0"]["attributes"]["error.type"] == "ZeroDivisionError"
    assert runs["0"]["events"] == ["exception"]
    steps = {step["parent"]: step["status"] for step in project.records(span="step divide")}
    assert steps == {runs["1"]["id"]: "UNSET", runs["0"]["id"]: "ERROR"}
    assert len(project.records(baggage="a")) == 2
    batch = spans("process batches")["batch"]
    assert batch["attributes"]["messaging.batch.message_count"] == len(batch["links"]) == 3
    assert set(batch["links"]) == {each["id"] for each in spans("send batches").values()}


def test_metrics_count_messages_and_time_operations(project):
    project.write(QUEUES, DELAYQUEUE=MIDDLEWARE).script("""
        from app.queues import *
        from django_delayqueue.testing import drain
        jobs.offer_batch([Offer(1), Offer(2), Offer(0)])
        drain(jobs, raise_errors=False)
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        record(metrics={
            f"{metric.name} in {metric.unit}": {
                point.attributes.get("error.type", ""): getattr(point, "count", None) or point.value
                for point in metric.data.data_points
            }
            for metric in scope.metrics
        })
    """)

    assert [each["metrics"] for each in project.records() if "metrics" in each] == [
        {
            "messaging.client.sent.messages in {message}": {"": 3},
            "messaging.client.operation.duration in s": {"": 1},
            "messaging.client.consumed.messages in {message}": {"": 2, "ZeroDivisionError": 1},
            "messaging.process.duration in s": {"": 2, "ZeroDivisionError": 1},
        }
    ]


def test_names_that_are_made_on_demand_give_a_bounded_number_of_series_and_spans(project):
    project.write(QUEUES + "Queue('shard-7')", DELAYQUEUE=MIDDLEWARE).script("""
        import itertools, uuid
        from app.queues import *
        from django_delayqueue.testing import drain
        for make in [Queue.named, Queue] * 100:
            make(f"answers/{uuid.uuid4()}").offer(1)
        for name in ["shard-7", "quotes", *map("".join, itertools.product("abcdefghij", repeat=2))]:
            Queue.named(name).offer(1)
        loop = Queue("loop")
        loop.handler(lambda message: [message.step(f"charge {n}", int) for n in range(5)])
        loop.offer(1)
        drain(loop)
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        [sent] = [each for each in scope.metrics if each.name == "messaging.client.sent.messages"]
        for point in sent.data.data_points:
            record(series=True, value=point.value, **point.attributes)
    """)

    name, template = "messaging.destination.name", "messaging.destination.template"
    series = {(s.get(name), s.get(template)): s["value"] for s in project.records(series=True)}
    assert (series[None, "answers/{id}"], series[None, "{other}"]) == (200, 52)
    assert (series["shard-7", None], series["quotes", None], len(series)) == (1, 1, 53)
    replies = project.records(span="send answers/{id}")
    assert len({span["attributes"][name] for span in replies}) == 200
    assert len(project.records(span="step charge {id}")) == 5
