"""What each integration costs, on PostgreSQL.

A drain of 10,000 messages and 1,000 single offers, with one middleware at a time. The SDKs are the
real ones. They build every span that they sample, and then drop it in place of sending it.
"""

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures
from tests.benchmarks.scenarios.offer import offer_rate

EXTRAS = ["sentry", "opentelemetry"]

SENTRY = """
import sentry_sdk

class Transport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        pass

sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Transport, traces_sample_rate={})
"""
OPENTELEMETRY = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(SpanExporter()))
metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
"""


def using(note, path, setup="", packages=()):
    settings = {"DELAYQUEUE": {"MIDDLEWARE": [f"django_delayqueue.{path}"]}}
    return OURS.but(note, settings=settings, queues=setup + OURS.queues, packages=packages)


WITH_SENTRY = "integrations.sentry.SentryMiddleware"
CONTENDERS = [
    OURS,
    using("middleware that does nothing", "Middleware"),
    using("locale", "integrations.locale.LocaleMiddleware"),
    using("Sentry, errors only", WITH_SENTRY, SENTRY.format(None), ("sentry-sdk",)),
    using("Sentry, every trace", WITH_SENTRY, SENTRY.format(1.0)),
    using(
        "OpenTelemetry, every trace",
        "integrations.opentelemetry.TracingMiddleware",
        OPENTELEMETRY,
        ("opentelemetry-sdk",),
    ),
]


def run(bench):
    def drain(contender):
        with bench.trial(contender) as trial:
            return round(1e6 / trial.drain(bench.size(10_000)), 1)

    def offer(contender):
        return round(1e6 / offer_rate(bench, contender, producers.offer_singly, bench.size(1000)))

    yield Figures("Drain", "µs a message", bench.interleave(drain, CONTENDERS))
    yield Figures("One offer", "µs", bench.interleave(offer, CONTENDERS))
