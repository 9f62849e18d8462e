"""Errors in people's words. The API's own are for programmers, and name Python's types."""

import json
import logging
import re

from django.db import IntegrityError
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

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


def of_json(data: str | bytes) -> str | None:
    """Why it is not JSON, or None if it is."""
    try:
        json.loads(data if isinstance(data, str) else data.decode())
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return gettext("It is empty. In JSON, nothing is written as null.")
        place = {"line": error.lineno, "column": error.colno}
        return gettext("It is not valid JSON: look at line %(line)d, column %(column)d.") % place
    except UnicodeDecodeError:
        return gettext("It is not text.")
    except ValueError:
        return gettext("It has a number with too many digits.")
    except RecursionError:
        return gettext("It is nested too deep.")
    return None


def of_payload(error: Exception) -> str:
    """What a serializer has refused."""
    if "UnicodeDecodeError" in (text := str(error)):
        return gettext("The payload cannot be decoded: it is not text.")
    if "Out of range float" in text:
        return gettext("The payload has NaN, Infinity or a number that is too large for JSON.")
    text = _WRONG_TYPE.sub(_in_words, _MISSING.sub(gettext("lacks") + " ", text))
    return _EXCEPTION_NAME.sub("", text)


def _in_words(types: re.Match[str]) -> str:
    names = {"wanted": _TYPES[types[1]], "found": _TYPES[types[2]]}
    return gettext("must be %(wanted)s, not %(found)s") % names


def of_write(error: Exception) -> str:
    if not isinstance(error, IntegrityError):
        return of_payload(error)
    logger.warning("The database refused a change made in the admin: %s", error)
    return gettext(
        "The table refused it: a value is missing, is in use already, or breaks one of the "
        "table's rules. The server's log names the rule."
    )
