"""Errors, queue spans and cron check-ins, for sentry-sdk 2 and 3."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC
from typing import Any

from ..core import validation
from ..core.spec import QueueSpec
from ..cron.declaring import Schedule
from ..cron.rules import Calendar, Cron, Daily, Every
from ..envelope import Envelope
from ..exceptions import ConfigurationError
from ..middleware import Middleware
from ..offers import OfferContext
from ..queues import Queue
from ..retry import Backoff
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
    import sentry_sdk
    from sentry_sdk.crons import capture_checkin
    from sentry_sdk.scope import add_global_event_processor
    from sentry_sdk.utils import event_from_exception
except ImportError as error:
    raise ConfigurationError(
        "This middleware needs sentry-sdk: install django-delayqueue with its `sentry` extra."
    ) from error

MAX_SLUG_LENGTH = 50
# The most that Sentry allows as a `max_runtime`.
LONGEST_MINUTES = 7 * 24 * 60
# For a lease to lapse, or for a retry to get a thread.
SPARE_MINUTES = 30

ORIGIN = f"auto.queue.{SYSTEM}"
FLUSH_SECONDS = 2

_sdk: Any = sentry_sdk
IS_VERSION_2 = hasattr(sentry_sdk, "start_transaction")
_REPORTED = "_delayqueue_reported"
_is_in_run = ContextVar("delayqueue_sentry_run", default=False)


class SentryMiddleware(Middleware):
    """Sends an event for each failure, and spans for offers, runs and steps."""

    @contextmanager
    def around_offer(self, queue: Queue[Any], context: OfferContext) -> Iterator[None]:
        attributes = _attributes("send", queue.name, context.message_keys)
        with _child_span("queue.publish", attributes[DESTINATION], attributes):
            # Outside a span, as for a schedule, the trace is one that the whole process shares.
            if sentry_sdk.get_current_span() is not None:
                scope = sentry_sdk.get_current_scope()
                context["sentry"] = dict(scope.iter_trace_propagation_headers())
            yield

    def batch_key(self, queue: Queue[Any], context: Mapping[str, Any]) -> None:
        """Let any messages share a batch, since it joins the trace of none of them."""

    @contextmanager
    def around_run(self, messages: Sequence[Envelope[Any]]) -> Iterator[None]:
        first, keys = messages[0], [message.key for message in messages]
        attributes = _attributes("process", first.queue, keys)
        headers = {}
        if len(messages) == 1:  # a batch's messages may come from different traces
            headers = first.context.get("sentry", {})
            attributes["messaging.message.retry.count"] = first.attempt - 1
            attributes["messaging.message.receive.latency"] = first._lease.lateness_ms
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_tags(
                _tags(first) if len(messages) == 1 else {"delayqueue.queue": first.queue}
            )
            with _root_span("queue.process", _name(first), attributes, headers):
                token = _is_in_run.set(True)
                try:
                    yield
                finally:
                    _is_in_run.reset(token)

    def around_step(self, message: Envelope[Any], name: str) -> AbstractContextManager[Any]:
        return _child_span("function", step_label(name), {STEP_NAME: name})

    def attempt_failed(
        self, message: Envelope[Any], exception: BaseException, will_retry: bool
    ) -> None:
        options: dict[str, Any] = {"mechanism": {"type": SYSTEM, "handled": False}}
        if IS_VERSION_2:  # which would otherwise send locals, whatever its settings say
            options["client_options"] = sentry_sdk.get_client().options
        event, hint = event_from_exception(exception, **options)
        event["transaction"] = _name(message)
        with sentry_sdk.isolation_scope() as scope:
            if not _is_in_run.get():
                scope.clear_breadcrumbs()
                _join_trace(message.context.get("sentry", {}))
            scope.set_tags(_tags(message) | {"delayqueue.will_retry": str(will_retry).lower()})
            sentry_sdk.capture_event(event, hint=hint)
        vars(exception)[_REPORTED] = True

    def worker_stopped(self) -> None:
        sentry_sdk.flush(FLUSH_SECONDS)


class CheckInMiddleware(Middleware):
    """Checks in for declared schedules, so that Sentry notices a run that fails or never comes.

    A tick has one check-in, which stays in progress through retries and waits.
    """

    @contextmanager
    def around_run(self, messages: Sequence[Envelope[Any]]) -> Iterator[None]:
        for message in messages:
            self._check_in(message, "in_progress")
        try:
            yield
        except NOT_FAILURES:
            for message in messages:
                self._check_in(message, "in_progress", is_put_off=True)
            raise
        for message in messages:
            is_put_off = message._lease.is_put_off
            self._check_in(message, "in_progress" if is_put_off else "ok", is_put_off=is_put_off)

    def attempt_failed(
        self, message: Envelope[Any], exception: BaseException, will_retry: bool
    ) -> None:
        if not will_retry:
            self._check_in(message, "error")

    def monitor_config(self, schedule: Schedule) -> dict[str, Any] | None:
        """Sentry's settings for its monitor, or None for no monitor. Override it to add margins."""
        rule = schedule.rule
        if isinstance(rule, Every) and rule.period_ms(0) % 60_000 == 0:
            minutes = rule.period_ms(0) // 60_000
            return {"schedule": {"type": "interval", "value": minutes, "unit": "minute"}}
        if isinstance(rule, Calendar) and (crontab := _crontab(rule)):
            zone = "UTC" if rule.zone is UTC else getattr(rule.zone, "key", None)
            if zone is not None:  # Sentry knows zones by name alone
                return {"schedule": {"type": "crontab", "value": crontab}, "timezone": zone}
        return None

    def _check_in(self, message: Envelope[Any], status: str, *, is_put_off: bool = False) -> None:
        name, _, _ = message.key.rpartition("/")
        store = message._lease.store
        for schedule in store.queue.schedules:
            is_its_tick = name == f"{schedule.name}/{schedule.config_hash}"
            if is_its_tick and (config := self.monitor_config(schedule)):
                minutes = _minutes_to_next_check_in(store.spec)
                if is_put_off and (minutes == LONGEST_MINUTES or "max_runtime" in config):
                    return  # there is no time to add, and Sentry takes only six check-ins a minute
                # Each check-in in progress moves Sentry's deadline, by the `max_runtime` it brings.
                sent: Any = {"max_runtime": LONGEST_MINUTES if is_put_off else minutes, **config}
                capture_checkin(_slug(schedule), _check_in_id(message), status, monitor_config=sent)


# Check-ins


def _check_in_id(message: Envelope[Any]) -> str:
    """An id that all the attempts of a tick share, and no other deployment's tick of that time.

    Sentry refuses an id that another project or environment has used, or that has finished, so a
    dead letter that is retried gets a new one too.
    """
    options, row = sentry_sdk.get_client().options, message._lease.row
    parts = (
        options["dsn"],
        options["environment"],
        message.queue,
        message.key,
        row.id,
        row.createdAt,
    )
    return uuid.uuid5(uuid.NAMESPACE_URL, "|".join(map(str, parts))).hex


def _minutes_to_next_check_in(spec: QueueSpec) -> int:
    """The longest that an attempt and the wait for its retry may take."""
    retry = spec.retry
    if spec.timeout_ms is None or not isinstance(retry, Backoff):
        return LONGEST_MINUTES
    wait_ms = 0 if retry.max_attempts == 1 else validation.duration_ms(retry.cap, "cap")
    minutes = math.ceil((spec.timeout_ms + (spec.lease_ms or 0) + wait_ms) / 60_000)
    return min(minutes + SPARE_MINUTES, LONGEST_MINUTES)


def _crontab(rule: Calendar) -> str | None:
    """The rule in five fields, or None if they cannot say it, as with seconds or 8:00 and 17:30."""
    if isinstance(rule, Cron) and len(rule.expression.split()) == 5:
        return rule.expression
    if isinstance(rule, Daily):
        hours = sorted({at.hour for at in rule.times})
        minutes = sorted({at.minute for at in rule.times})
        if len(hours) * len(minutes) == len(rule.times) and not any(t.second for t in rule.times):
            return f"{','.join(map(str, minutes))} {','.join(map(str, hours))} * * *"
    return None


def _slug(schedule: Schedule) -> str:
    """A monitor's name. One that had to be changed to fit ends in a hash, so no two are alike."""
    name = f"{schedule.queue.name}-{schedule.name}"
    slug = re.sub(r"[^a-z0-9_-]+", "-", name.lower())
    if slug == name and len(slug) <= MAX_SLUG_LENGTH:
        return slug
    return f"{slug[9 - MAX_SLUG_LENGTH :]}-{uuid.uuid5(uuid.NAMESPACE_URL, name).hex[:8]}"


# Spans and events. Version 2 of the SDK has transactions, and version 3 only spans.


def _join_trace(headers: dict[str, str]) -> None:
    """Put the current scope in the trace that the headers name, or else in a new one."""
    if headers or IS_VERSION_2:
        _sdk.continue_trace(headers)
    else:
        _sdk.new_trace()


def _root_span(
    op: str, name: str, attributes: dict[str, Any], headers: dict[str, str]
) -> AbstractContextManager[None]:
    if IS_VERSION_2:
        transaction = _sdk.continue_trace(headers, op=op, name=name, source="task", origin=ORIGIN)
        return _entered(_sdk.start_transaction(transaction), attributes)
    _join_trace(headers)
    attributes = {**attributes, "sentry.segment.name.source": "task"}
    return _entered(_start(op, name, attributes, parent_span=None), {})


def _child_span(op: str, name: str, attributes: dict[str, Any]) -> AbstractContextManager[None]:
    """A span within the current one, if there is one."""
    if sentry_sdk.get_current_span() is None:
        return nullcontext()
    if IS_VERSION_2:
        return _entered(_sdk.start_span(op=op, name=name, origin=ORIGIN), attributes)
    return _entered(_start(op, name, attributes), {})


def _start(op: str, name: str, attributes: dict[str, Any], **options: Any) -> Any:
    attributes = {"sentry.op": op, "sentry.origin": ORIGIN, **attributes}
    return _sdk.start_span(name=name, attributes=attributes, **options)


@contextmanager
def _entered(span: Any, data: dict[str, Any]) -> Iterator[None]:
    """Run a block in a span. An exception that is no failure is raised after the span ends."""
    for name, value in data.items():
        span.set_data(name, value)
    passing = None
    with span:
        try:
            yield
        except NOT_FAILURES as error:
            passing = error
        if IS_VERSION_2:
            span.set_status("ok")
    if passing is not None:
        raise passing


@add_global_event_processor
def _drop_repeats(event: Any, hint: Any) -> Any:
    """Drop the events that come from logging a failure, as this package and django.tasks do."""
    _, exception, _ = hint.get("exc_info") or (None, None, None)
    return None if "log_record" in hint and hasattr(exception, _REPORTED) else event


def _attributes(operation: str, queue: str, keys: Sequence[str]) -> dict[str, Any]:
    """A span's attributes. The queue goes by its label, since Sentry makes a series of each."""
    return {
        **operation_attributes(operation),
        DESTINATION: queue_label(queue),
        **key_attributes(keys),
    }


def _name(message: Envelope[Any]) -> str:
    return message.task_name or queue_label(message.queue)


def _tags(message: Envelope[Any]) -> dict[str, str]:
    tags = {
        "queue": message.queue,
        "key": message.key,
        "attempt": message.attempt,
        "group": message.group,
        "task": message.task_name,
    }
    return {f"delayqueue.{name}": str(value) for name, value in tags.items() if value is not None}
