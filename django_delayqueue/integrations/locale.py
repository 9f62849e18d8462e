"""The offer's language and time zone, in the handler."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

    def around_run(self, messages: Sequence[Envelope[Any]]) -> AbstractContextManager[None]:
        """Activate the messages' locale. A mixed burst gets none: any would be wrong for some."""
        first, *others = [message.context.get("locale") for message in messages]
        # Nothing has to be put back, since each call of a handler has a context of its own.
        if first is not None and others.count(first) == len(others):
            _activate(first)
        return nullcontext()


@contextmanager
def override(message: Envelope[Any]) -> Iterator[None]:
    """Activate the locale of one message of a batch: `with override(message): ...`."""
    language, zone = translation.get_language(), timezone.get_current_timezone()
    with translation.override(language), timezone.override(zone):
        if (locale := message.context.get("locale")) is not None:
            _activate(locale)
        yield


def _activate(locale: Mapping[str, Any]) -> None:
    language, zone = locale["language"], locale["timezone"]
    timezone.activate(zone if isinstance(zone, str) else timezone.get_fixed_timezone(zone))
    if language is None:
        translation.deactivate_all()
    else:
        translation.activate(language)


def _current_zone() -> str | int:
    """Its name in the time zone database, or else its offset in minutes."""
    zone = timezone.get_current_timezone()
    offset = datetime.now(zone).utcoffset() or timedelta()
    return getattr(zone, "key", None) or offset // timedelta(minutes=1)
