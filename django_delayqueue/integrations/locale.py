"""The offer's language and time zone, in the handler."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone, translation

from ..envelope import Envelope
from ..middleware import Middleware
from ..offers import OfferContext
from ..queues import Queue


class LocaleMiddleware(Middleware):
    """Runs a handler in the language and time zone that were active at the offer."""

    @contextmanager
    def around_offer(self, queue: Queue[Any], context: OfferContext) -> Iterator[None]:
        context["locale"] = {"language": translation.get_language(), "timezone": _current_zone()}
        yield

    def batch_key(self, queue: Queue[Any], context: Mapping[str, Any]) -> object:
        """Divide a batch by locale. A debounce's burst stays one run, whoever took part in it."""
        groups = queue.spec.groups
        return None if groups and groups.debounce is not None else context.get("locale")

    @contextmanager
    def around_run(self, messages: Sequence[Envelope[Any]]) -> Iterator[None]:
        """Activate the messages' locale. A mixed burst gets none: any would be wrong for some."""
        first, *others = [message.context.get("locale") for message in messages]
        with _activated(first) if all(each == first for each in others) else nullcontext():
            yield


def override(message: Envelope[Any]) -> ExitStack:
    """Activate the locale of one message of a batch: `with override(message): ...`."""
    return _activated(message.context.get("locale"))


def _activated(locale: dict[str, Any] | None) -> ExitStack:
    with ExitStack() as stack:
        if locale is not None:
            zone = locale["timezone"]
            if not isinstance(zone, str):
                zone = timezone.get_fixed_timezone(zone)
            stack.enter_context(translation.override(locale["language"]))
            stack.enter_context(timezone.override(zone))
        return stack.pop_all()


def _current_zone() -> str | int:
    """Its name in the time zone database, or else its offset in minutes."""
    zone = timezone.get_current_timezone()
    offset = datetime.now(zone).utcoffset() or timedelta()
    return getattr(zone, "key", None) or offset // timedelta(minutes=1)
