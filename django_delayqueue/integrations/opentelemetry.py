"""Spans and metrics by OpenTelemetry's conventions for messaging."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..envelope import Envelope
from ..exceptions import ConfigurationError
from ..lifecycle.exits import summary_of
from ..middleware import Middleware
from ..offers import OfferContext
from ..queues import Queue
from ._spans import (
    DESTINATION,
    NOT_FAILURES,
    STEP_NAME,
    SYSTEM,
    key_attributes,
    operation_attributes,
    queue_label,
    step_label,
)

try:
    from opentelemetry import baggage, metrics, propagate, trace
    from opentelemetry import context as otel_context
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode
except ImportError as error:
    raise ConfigurationError(
        "TracingMiddleware needs opentelemetry-api: install django-delayqueue with its "
        "`opentelemetry` extra."
    ) from error

# The conventions' buckets for durations in seconds. The SDK's own suit milliseconds.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
FLUSH_MS = 2000


class TracingMiddleware(Middleware):
    """Records spans and metrics for offers, runs and steps.

    A run is a trace of its own, linked to its offer, since it may come days later.
    """

    def __init__(self) -> None:
        self._tracer, meter = trace.get_tracer(SYSTEM), metrics.get_meter(SYSTEM)

        def durations(name: str, what: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", what, explicit_bucket_boundaries_advisory=BUCKETS
            )

        self._durations = {
            "send": durations("messaging.client.operation.duration", "Time taken by offers."),
            "process": durations("messaging.process.duration", "Time taken by handlers."),
        }
        self._counts = {
            "send": meter.create_counter(
                "messaging.client.sent.messages", "{message}", "Messages offered."
            ),
            "process": meter.create_counter(
                "messaging.client.consumed.messages", "{message}", "Messages given to handlers."
            ),
        }

    @contextmanager
    def around_offer(self, queue: Queue[Any], context: OfferContext) -> Iterator[None]:
        with self._operation("send", queue.name, context.message_keys, kind=SpanKind.PRODUCER):
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
            if carrier:
                context["opentelemetry"] = carrier
            yield

    def batch_key(self, queue: Queue[Any], context: Mapping[str, Any]) -> None:
        """Let any messages share a batch, since it joins the trace of none of them."""

    @contextmanager
    def around_run(self, messages: Sequence[Envelope[Any]]) -> Iterator[None]:
        first, keys = messages[0], [message.key for message in messages]
        offers = [
            propagate.extract(message.context.get("opentelemetry", {}), Context())
            for message in messages
        ]
        spans = [trace.get_current_span(offer).get_span_context() for offer in offers]
        links = [
            Link(span, key_attributes([key]))
            for span, key in zip(spans, keys, strict=True)
            if span.is_valid
        ]
        token = otel_context.attach(_baggage_of(offers[0]) if len(offers) == 1 else Context())
        try:
            with self._operation(
                "process", first.queue, keys, kind=SpanKind.CONSUMER, links=links
            ) as span:
                if len(messages) == 1:
                    span.set_attribute("messaging.django_delayqueue.attempt", first.attempt)
                if first.task_name is not None:
                    span.set_attribute("code.function.name", first.task_name)
                yield
        finally:
            otel_context.detach(token)

    @contextmanager
    def around_step(self, message: Envelope[Any], name: str) -> Iterator[None]:
        with self._span(step_label(name), {STEP_NAME: name}):
            yield

    def worker_stopped(self) -> None:
        for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
            if flush := getattr(provider, "force_flush", None):  # only the SDK's have one
                flush(FLUSH_MS)

    @contextmanager
    def _operation(
        self, operation: str, queue: str, keys: Sequence[str], **options: Any
    ) -> Iterator[Span]:
        label, began = queue_label(queue), time.perf_counter()
        # The conventions allow a destination's name on a metric only if there are few such names.
        labels = operation_attributes(operation)
        labels[DESTINATION if label == queue else "messaging.destination.template"] = label
        attributes = labels | {DESTINATION: queue} | key_attributes(keys)
        try:
            with self._span(f"{operation} {label}", attributes, **options) as span:
                yield span
        except BaseException as error:
            labels |= _error_attributes(error)
            raise
        finally:
            self._durations[operation].record(time.perf_counter() - began, labels)
            self._counts[operation].add(len(keys), labels)

    @contextmanager
    def _span(self, name: str, attributes: dict[str, Any], **options: Any) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            name,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
            **options,
        ) as span:
            try:
                yield span
            except BaseException as error:
                if failure := _error_attributes(error):
                    span.set_attributes(failure)
                    span.record_exception(error)
                    span.set_status(StatusCode.ERROR, summary_of(error))
                raise


def _baggage_of(offer: Context) -> Context:
    """A context with the offer's baggage but not its span, which would become the run's parent."""
    context = Context()
    for name, value in baggage.get_all(offer).items():
        context = baggage.set_baggage(name, value, context)
    return context


def _error_attributes(error: BaseException) -> dict[str, str]:
    if isinstance(error, NOT_FAILURES):
        return {}
    name = f"{type(error).__module__}.{type(error).__qualname__}"
    return {"error.type": name.removeprefix("builtins.")}
