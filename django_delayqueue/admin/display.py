"""Times, numbers, states and errors as people read them. Whatever is from a table is escaped."""

import json
import logging
import re
from datetime import datetime
from typing import TYPE_CHECKING

from django.db import IntegrityError
from django.utils import dateformat, formats, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ..core import clock
from ..models import ArchivedMessage
from ..models.columns import Claimable, state_of
from ..status.counting import Count

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    Text = StrOrPromise
else:
    Text = str

STATES = {
    "due": _("due"),
    "scheduled": _("scheduled"),
    "running": _("running"),
    "retrying": _("retrying"),
    "blocked": _("blocked"),
    "held": _("held"),
}
_SHORT_UNITS = ((86400, _("%s d")), (3600, _("%s h")), (60, _("%s min")), (1, _("%s s")))
_UNITS = (
    (365 * 86400, ngettext_lazy("%d year", "%d years")),
    (86400, ngettext_lazy("%d day", "%d days")),
    (3600, ngettext_lazy("%d hour", "%d hours")),
    (60, ngettext_lazy("%d minute", "%d minutes")),
    (1, ngettext_lazy("%d second", "%d seconds")),
)


logger = logging.getLogger("django_delayqueue")

_TYPES = {
    "str": _("text"),
    "int": _("a whole number"),
    "float": _("a number"),
    "bool": _("true or false"),
    "dict": _("an object"),
    "list": _("a list"),
    "NoneType": _("null"),
}
_WRONG_TYPE = re.compile(r"must be ({0}), not ({0})\b".format("|".join(_TYPES)))
_MISSING = re.compile(r"is not a valid \w+: [\w.<>]+\(\) missing \d+ required [\w -]+: ")
_EXCEPTION_NAME = re.compile(r"\b\w*(?:Error|Exception): ")

# These patterns are for databases too, so they keep to what all of them understand.
CLASS_NAME = "_*[A-Z][A-Za-z0-9_]*"
SOME_ERROR = "Error"
"""Stands for an error whose text does not begin with a class."""
_NEXT_IN_CHAIN = re.compile("(?:the following exception|another exception occurred):\n\n")
_CLASS_AFTER_FRAMES = re.compile(
    r'^  File ".*\n(?: .*\n)*+(?:[\w<>]+\.)*(\w+)(?=: |$)', re.MULTILINE
)


def span(seconds: float) -> str:
    """A length of time in one unit: "3 hours". Django's `timesince` has no seconds."""
    size, words = next((unit for unit in _UNITS if seconds >= unit[0] * 0.99), _UNITS[-1])
    return str(words % round(seconds / size))


def short_span(seconds: float) -> str:
    """A length of time for a narrow column: "3 h"."""
    size, unit = next((each for each in _SHORT_UNITS if seconds >= 2 * each[0]), _SHORT_UNITS[-1])
    return str(unit % round(seconds / size))


def duration(seconds: float) -> str:
    """A length of time that may be only milliseconds, to within a twentieth: "2.5 h"."""
    if seconds < 1:
        return gettext("%d ms") % round(seconds * 1000)
    size, unit = next(each for each in _SHORT_UNITS if seconds >= each[0])
    return str(unit % rate(seconds / size))


def relative(moment: datetime) -> str:
    """How far a time is from now: "in 3 hours" or "2 days ago"."""
    seconds = (clock.to_ms(moment) - clock.now_ms()) / 1000
    if abs(seconds) < 1:
        return gettext("now")
    phrase = gettext("in %(span)s") if seconds > 0 else gettext("%(span)s ago")
    return phrase % {"span": span(abs(seconds))}


def local(moment: datetime) -> datetime:
    return timezone.localtime(moment) if timezone.is_aware(moment) else moment


def exact(moment: datetime) -> str:
    moment = local(moment)
    return f"{formats.date_format(moment)}, {dateformat.format(moment, 'H:i:s T')}"


def when(moment: datetime | None) -> SafeString | None:
    """A time for a list: "in 3 hours", with the exact time as its tooltip."""
    if moment is None:
        return None
    html = '<time class="dq-time" datetime="{}" title="{}">{}</time>'
    return format_html(html, local(moment).isoformat(), exact(moment), relative(moment))


def when_exactly(moment: datetime | None) -> SafeString | None:
    """The exact time, followed by how far it is from now."""
    if moment is None:
        return None
    html = '<time class="dq-time" datetime="{}">{}</time> <span class="quiet">({})</span>'
    return format_html(html, local(moment).isoformat(), exact(moment), relative(moment))


def badge(state: str, label: object) -> SafeString:
    return format_html('<span class="dq-badge dq-{}">{}</span>', state, label)


def state_badge(row: Claimable) -> SafeString:
    state = state_of(row)
    return badge(state, STATES[state])


def outcome_badge(row: ArchivedMessage) -> SafeString:
    return badge(row.outcome, row.get_outcome_display())


def number(count: Count) -> str:
    """A count as "1,000", or as "1,000+" if counting stopped early."""
    return formats.number_format(count.value, force_grouping=True) + ("+" if count.capped else "")


def whole(value: float) -> str:
    """Round a number, and group its digits."""
    return number(Count(round(value)))


def rate(per_minute: float) -> str:
    """A rate, with a decimal while it is small, so that a trickle is not shown as nothing."""
    if per_minute >= 10 or per_minute == 0:
        return whole(per_minute)
    return formats.number_format(f"{max(per_minute, 0.1):.1f}".removesuffix(".0"))


def error_cell(traceback: str | None) -> SafeString | None:
    line = headline(traceback)
    return format_html('<span class="dq-error" title="{0}">{0}</span>', line) if line else None


def headline(traceback: str | None) -> str | None:
    """The line that names the exception: the first after the last of the indented frames."""
    lines = (traceback or "").strip().splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames else lines
    line = next((line for line in after if line[:1].strip()), lines[-1] if lines else None)
    return line and Truncator(line).chars(120)


def error_class(error: str | None) -> str | None:
    """Only the exception's class, from a traceback or a summary, since its text may quote data."""
    if not error:
        return None
    error = _NEXT_IN_CHAIN.split(error)[-1]
    if names := _CLASS_AFTER_FRAMES.findall(error):
        return str(names[-1])
    found = re.match(summary_pattern(CLASS_NAME), error.partition("\n")[0])
    return found[2] if found else SOME_ERROR


def summary_pattern(class_name: str) -> str:
    """Matches the line that names an exception of this class."""
    return f"^([A-Za-z0-9_<>]+[.])*({class_name})(: |$)"


# Errors in people's words. The API's own are for programmers, and name Python's types.


def json_problem(data: str | bytes) -> str | None:
    """Why the data is not JSON, or None if it is."""
    try:
        json.loads(data if isinstance(data, str) else data.decode())
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return gettext("It is empty. In JSON, nothing is written as null.")
        where = {"line": error.lineno, "column": error.colno}
        return gettext("It is not valid JSON: look at line %(line)d, column %(column)d.") % where
    except UnicodeDecodeError:
        return gettext("It is not text.")
    except ValueError:
        return gettext("It has a number with too many digits.")
    except RecursionError:
        return gettext("It is nested too deep.")
    return None


def payload_problem(error: Exception) -> str:
    """Why a serializer has refused a payload."""
    if "UnicodeDecodeError" in (text := str(error)):
        return gettext("The payload cannot be decoded: it is not text.")
    if "Out of range float" in text:
        return gettext("The payload has NaN, Infinity or a number that is too large for JSON.")
    text = _WRONG_TYPE.sub(_in_words, _MISSING.sub(gettext("lacks") + " ", text))
    return _EXCEPTION_NAME.sub("", text)


def _in_words(types: re.Match[str]) -> str:
    names = {"wanted": _TYPES[types[1]], "found": _TYPES[types[2]]}
    return gettext("must be %(wanted)s, not %(found)s") % names


def write_problem(error: Exception) -> str:
    """Why a write failed. The database's own words go only to the server's log."""
    if not isinstance(error, IntegrityError):
        return payload_problem(error)
    logger.warning("The database refused a change made in the admin: %s", error)
    return gettext(
        "The table refused it: a value is missing, is in use already, or breaks one of the "
        "table's rules. The server's log names the rule."
    )
