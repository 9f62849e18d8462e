"""The language of the search box. Every term must match."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import F, Model, Q, QuerySet
from django.db.models.functions import Lower
from django.db.models.lookups import Contains
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import encryption, registry
from ..core.kinds import queue_name_of
from ..db.store import unsearchable
from ..models.payload_lookups import Key
from . import index_ranges

HELP = _(
    "A key or its beginning, words from an error, or a payload field such as customer.country=DE. "
    'To be precise, use key:…, prefix:…, group:…, error:… or text:…, and "quotes" around '
    "spaces."
)
KEYS_HELP = _(
    "A key, or a part of one. To be precise, use key:…, prefix:… or group:…, and "
    '"quotes" around spaces.'
)
NOT_PERMITTED = _("To search in payloads or errors, you need the permission to view payloads.")
MAX_LENGTH = 500
MAX_TERMS = 10
MAX_DEPTH = 20

# Phones and word processors capitalise a first word, and turn quotes into curly ones.
_CURLY = "“”„«»\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
_TERM = re.compile(
    rf"""(?: (?P<operator>(?ai:key|prefix|schedule|group|error|text)):
           | (?P<path>[^\s"={_CURLY}]*)= )?
        (?: "(?P<quoted>(?:[^"\\]|\\.)*)"(?!\S)
          | ["{_CURLY}](?P<curly>.*?)["{_CURLY}](?!\S)
          | (?P<bare>\S*) ) \s*""",
    re.VERBOSE,
)
# A number is an index into a list, and databases refuse one that is negative or too large.
_FIELD = re.compile(r"\d{1,9}|(?![\d_]+$)[\w$@][\w$@:/-]*|_+")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,39})(\.[0-9]+)?")


class Term(NamedTuple):
    """One condition of a search. `path` is that of a payload's field."""

    operator: str
    value: str
    path: str = ""

    @property
    def reads_errors(self) -> bool:
        return self.operator in ("error", "text")

    def for_the_log(self) -> str:
        """Its text, without a value that may be from a payload."""
        if self.operator == "field":
            return f"{self.path}=…"
        return term(self.operator, "…" if self.reads_errors else self.value)


def make_explicit(rows: QuerySet[Model], text: str) -> str:
    """Rewrite text that some key starts with as `prefix:text`, which can use an index."""
    text = text.strip()
    if "\0" in text or len(text) > MAX_LENGTH:
        limit = {"limit": MAX_LENGTH}
        raise ValidationError(gettext("A search is up to %(limit)d characters, none NUL.") % limit)
    if text and rows.filter(_in_any_kind(rows), _starts_with(text)).exists():
        return term("prefix", text)
    return text


def term(operator: str, value: str) -> str:
    """The text of a term, quoted if need be."""
    if re.search(rf'[\s"{_CURLY}]', value):
        value = '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", value))
    return f"{operator}:{value}"


def parse(text: str) -> list[Term]:
    terms = [_term(match) for match in _TERM.finditer(text.strip()) if match[0]]
    if len(terms) > MAX_TERMS:
        raise ValidationError(gettext("A search has up to %d terms.") % MAX_TERMS)
    return terms


def parse_or_nothing(text: str) -> list[Term]:
    """The terms of a search that may be in another language: a `Queued` model has Django's."""
    try:
        return parse(text)
    except ValidationError:
        return []


def _term(match: re.Match[str]) -> Term:
    shown, path, value = {"term": match[0].strip()}, match["path"], match["bare"]
    if match["curly"] is not None:
        value = match["curly"]
    elif value is None:
        value = re.sub(r"\\(.)", r"\1", match["quoted"])
    elif value.startswith(('"', "“", "„")):
        raise ValidationError(gettext("The quote in %(term)s does not end with it.") % shown)
    elif not value:
        raise ValidationError(gettext("A value must follow “%(term)s”.") % shown)
    if path is None:
        return Term((match["operator"] or "text").lower(), value)
    names = path.split(".")
    if len(names) > MAX_DEPTH or not all(map(_FIELD.fullmatch, names)):
        problem = gettext("“%(term)s” names no payload field. Write it like customer.country=DE.")
        raise ValidationError(problem % shown)
    return Term("field", value, path)


def is_indexed(terms: Sequence[Term]) -> bool:
    """Whether an index finds the rows for every term."""
    return all(term.operator in ("key", "prefix", "schedule") for term in terms)


def unsearchable_queues(
    rows: QuerySet[Model], terms: Sequence[Term], chosen: str | None
) -> list[str]:
    """The encrypted queues that the terms cannot see into. Raises if that is all that is asked."""
    encrypted = registry.encrypted_names()
    if not encrypted or not any(each.reads_errors or each.path for each in terms):
        return []
    if chosen in encrypted and any(each.operator in ("error", "field") for each in terms):
        raise unsearchable(chosen)
    return sorted(encrypted & set(map(queue_name_of, index_ranges.kinds(rows, chosen or None))))


def apply(rows: QuerySet[Model], terms: Sequence[Term], *, keys_only: bool) -> QuerySet[Model]:
    """The rows that match all the terms. `keys_only` is for a user who may not see payloads."""
    if keys_only and any(each.operator in ("error", "field") for each in terms):
        raise ValidationError(NOT_PERMITTED)
    for index, (operator, value, path) in enumerate(terms):
        match operator:
            case "key":
                rows = rows.filter(_in_any_kind(rows), pKey=value)
            case "prefix":
                rows = rows.filter(_in_any_kind(rows), _starts_with(value))
            case "schedule":
                rows = rows.filter(_in_any_kind(rows), _is_tick_of(value))
            case "group":
                rows = rows.filter(_in_any_kind(rows), group=value)
            case "error":
                rows = rows.filter(_in_error(value))
            case "text":
                # Under a key's binary collation, `icontains` would heed case on MySQL.
                # And some databases put only ASCII in lower case.
                in_key = Q(Contains(Lower("pKey"), value.lower())) | Q(pKey__contains=value)
                rows = rows.filter(in_key if keys_only else in_key | _in_error(value))
            case _:
                rows = _with_field(rows, f"delayqueue_field{index}", path, value)
    return rows


def _in_error(text: str) -> Q:
    # A short word occurs in ciphertext by chance.
    return Q(lastError__icontains=text) & ~Q(lastError__startswith=encryption.MARK)


def _in_any_kind(rows: QuerySet[Model]) -> Q:
    """Matches every row, but lets the query use the index on (pKind, pKey)."""
    kinds = index_ranges.kinds(rows)
    return Q(pKind__in=kinds) if len(kinds) <= index_ranges.MAX_RANGES else Q()


def _starts_with(prefix: str) -> Q:
    # A range, because `startswith` ignores case on SQLite.
    return Q(pKey__gte=prefix, pKey__lt=prefix + "\U0010ffff")


def _is_tick_of(schedule: str) -> Q:
    """Match a schedule's ticks.

    The slashes are counted, since the keys of "daily/7" begin with "daily/" too.
    """
    parts = "[^/]*/" * (schedule.count("/") + 2)
    return _starts_with(f"{schedule}/") & Q(pKey__regex=f"^{parts}[0-9]+(-[0-9a-f]+)?$")


def _with_field(rows: QuerySet[Model], alias: str, path: str, value: str) -> QuerySet[Model]:
    # Built by hand, or a field called "contains" or "in" would be taken for a lookup.
    field: F | Key = F("payload__json")
    for name in path.split("."):
        field = Key(name, field)
    matches = Q((alias, value))
    if _LITERAL.fullmatch(value):  # match both 3345 and "3345"
        matches |= Q((alias, json.loads(value)))
    rows = rows.exclude(pKind__in=list(registry.encrypted_kinds()))  # the page says so
    found: QuerySet[Model] = rows.alias(**{alias: field}).filter(matches)
    return found
