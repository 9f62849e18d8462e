"""`payload__json` goes by value. A row that a filter misses is one that `exclude` would delete."""

import json
import pickle

import pytest
from django.db import NotSupportedError
from django.db.models import F, JSONField, Value

from django_delayqueue import Bytes, Offer, Queue
from django_delayqueue.models import DelayedMessage

pytestmark = pytest.mark.django_db
rows = DelayedMessage.objects

# No two are equal. Beside each is how another program might write it.
VALUES = [
    ({"order": 7}, ' { "order" : 7.0 }\n'),
    ({"order": "7"}, r'{"\u006frder": "\u0037"}'),
    ({"order": 7, "é/😀": ["ü", None]}, r'{"\u00E9\/\ud83d\ude00": ["\u00fc", null], "order": 7}'),
    ({'a"%s': {"0": True, "": {}}}, '{"a\\"%s": {"": { }, "0": true}}'),
    *[({}, "{ }"), ([], "[ ]"), ([7], "[ 7e0 ]"), ([1, 2], "[1, 2]"), ([2, 1], "[2, 1]")],
    *[(7, "70e-1"), (1, "1.0"), (0, "-0.0"), (0.1, "0.10"), (1e20, str(10**20)), (1e200, "1E200")],
    *[(2**53, f"{2**53}"), (2**53 + 1, f"{2**53 + 1}"), (True, " true"), (False, "false ")],
    *[(text, f" {json.dumps(text)} ") for text in ("7", "true", "null", "[7]", "", "Zoë", "zoë")],
    ("Zoë ", r'"Zo\u00eb "'),
]


def keys(found):
    return sorted(found.values_list("pKey", flat=True))


def store(key, value, text):
    Queue("jobs").offer_batch([Offer(value, key=key), Offer(0, key=f"{key} foreign")])
    rows.filter(pKey=f"{key} foreign").update(payload=text.encode())
    return [key, f"{key} foreign"]


@pytest.mark.parametrize("name", [None, "a", "größe"])
def test_equal_values_are_found_and_no_others(name):
    lookup = "payload__json" if name is None else f"payload__json__{name}"
    twins = [
        store(f"{n:02}", value, text)
        if name is None
        else store(f"{n:02}", {name: value}, f"{{{json.dumps(name)}: {text}}}")
        for n, (value, text) in enumerate(VALUES)
    ]
    everything = keys(rows)
    Queue("raw", serializer=Bytes()).offer(b"7")

    for (value, text), expected in zip(VALUES, twins, strict=True):
        assert keys(rows.filter(**{lookup: value})) == expected, value
        assert keys(rows.filter(**{f"{lookup}__in": [json.loads(text), "x"]})) == expected, value
        assert keys(rows.exclude(**{lookup: value})) == sorted({*everything} - {*expected}), value
    every_other = rows.filter(**{f"{lookup}__in": [value for value, _ in VALUES[::2]]})
    assert keys(pickle.loads(pickle.dumps(every_other))) == [k for two in twins[::2] for k in two]
    assert every_other.update(priority=1) == 2 * len(twins[::2])
    assert keys(rows.filter(**{f"{lookup}__in": []})) == []

    rows.exclude(**{lookup: {"order": 7}}).delete()
    assert keys(rows.in_queue("jobs")) == twins[0]


@pytest.mark.filterwarnings("ignore:Using None as the right-hand side")
def test_null_is_a_value_and_a_missing_field_is_none():
    whole, field = store("whole", None, " null "), store("field", {"a": None}, '{"a": null }')
    word = store("word", {"a": "null"}, '{"a": "null"}')

    assert keys(rows.filter(payload__json=None)) == whole
    assert keys(rows.filter(payload__json=Value(None, JSONField()))) == whole
    assert keys(rows.filter(payload__json__a=None)) == field
    assert keys(rows.exclude(payload__json__a=None)) == word


def test_the_deepest_searchable_payload_is_found():
    deep = "é"
    for _ in range(31):
        deep = {"a": deep}
    found = store("deep", deep, json.dumps(deep))

    assert keys(rows.filter(payload__json=deep)) == found


@pytest.mark.parametrize(
    "lookup",
    [
        {"größe__gt": 2},
        {"größe__isnull": False},
        {"has_key": "größe"},
        {"has_keys": ["größe", "名"]},
        {"名__0__has_any_keys": ["é", "x"]},
        {"名__0__é__startswith": "Zoë"},
        {"名__0__é__icontains": "Oë"},
        {"名__0__é__iexact": "zoë"},
        {"名__0__é__regex": "^Zo"},
        pytest.param(
            {"contains": {"名": [{"é": "Zoë"}]}},
            marks=pytest.mark.only_on("postgresql", "mariadb", "mysql"),
        ),
    ],
    ids=lambda lookup: next(iter(lookup)).rpartition("__")[2],
)
def test_every_lookup_finds_a_field_whose_name_is_not_ascii(lookup):
    value = {"größe": 3, "名": [{"é": "Zoë"}]}
    found = store("k", value, json.dumps(value))
    Queue("jobs").offer({"grösse": 3})

    assert keys(rows.filter(**{f"payload__json__{k}": v for k, v in lookup.items()})) == found
    assert list(rows.filter(pKey__in=found).values_list("payload__json__größe")) == [(3,), (3,)]


def test_fields_are_compared_with_each_other():
    Queue("jobs").offer_batch([Offer({"a": 1, "b": b}, key=f"{b}") for b in (1, 2)])

    assert keys(rows.filter(payload__json__a=F("payload__json__b"))) == ["1"]


@pytest.mark.only_on("sqlite", "mariadb")
def test_a_whole_payload_is_not_compared_with_an_expression_as_text():
    with pytest.raises(NotSupportedError, match="whole payload with an expression"):
        rows.exclude(payload__json=F("headers")).count()
