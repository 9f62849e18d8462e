"""What the import's tasks make of a file. They are run here without Spark, which takes long."""

import gzip
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from django_delayqueue import InvalidArgument, Queue, Text
from django_delayqueue.core import clock
from django_delayqueue.spark.errors import PipelineError
from django_delayqueue.spark.files import source, times
from django_delayqueue.spark.files.layout import BadFile, Layout
from django_delayqueue.spark.importing import Import

pytestmark = [pytest.mark.spark, pytest.mark.once]

CLEAN = """key,at,full_name,details
007,2031-03-14 09:30,Zoë €,"{""plan"": ""a,b;c""}"
008,2031-04-25 18:00,"Müller, J",
"""
EXPECTED = [
    ("007", "2031-03-14 08:30", {"full_name": "Zoë €", "details": {"plan": "a,b;c"}}),
    ("008", "2031-04-25 16:00", {"full_name": "Müller, J", "details": None}),
]
LINES = [json.dumps({"Key": key, "at": f"{at}Z", **payload}) for key, at, payload in EXPECTED]


def separated(by):
    return CLEAN.replace(",", by).replace(f"a{by}b", "a,b").replace(f"r{by} J", "r, J")


@pytest.fixture
def read(tmp_path, as_executor):
    def read(content, name="rows.csv", **flags):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        job = Import(str(path), "mail", Layout("Europe/Berlin", **flags))
        reader = source.FileReader(as_executor(), "mail", job.files, job.layout)
        return [row for p in reader.partitions() for b in reader.read(p) for row in b.to_pylist()]

    return read


def messages(rows):
    assert [row["problem"] for row in rows if row["problem"]] == []
    return [
        (r["key"], f"{clock.to_datetime(r['due_ms']):%Y-%m-%d %H:%M}", json.loads(r["payload"]))
        for r in rows
    ]


SPELLINGS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "cp1252", "utf-16", "utf-16-be")},
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "spaces": separated(", "),
    "sep line": "sep=;\n" + separated(";"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header": CLEAN.replace("key,at,full_name", " KEY , At,Full Name "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": 'Spring "25, all shops\nKey,Value\n\n' + CLEAN,
    "title wider than the header": "Key,Spring,2031,all,the,shops\n" + CLEAN,
    "the key's name as the title": "Key\n" + separated(";"),
    "line break in a name": CLEAN.replace("full_name", '"Full\nName"'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "JSON Lines": "\ufeff" + "\r\n\r\n".join(LINES),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_gives_the_same_messages_however_it_was_saved(read, spelling):
    assert messages(read(SPELLINGS[spelling])) == EXPECTED


def test_compressed_files_and_parquet_give_them_too(read, tmp_path):
    assert messages(read(gzip.compress(CLEAN.encode()), "rows.csv.gz")) == EXPECTED
    local = [datetime(2031, 3, 14, 9, 30), datetime(2031, 4, 25, 18)]
    rows = [
        {"key": key, "at": at, **rest} for (key, _, rest), at in zip(EXPECTED, local, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert messages(read(None, "rows")) == EXPECTED


def test_tasks_share_a_large_file_whose_first_accent_comes_late(read, monkeypatch):
    monkeypatch.setattr(source, "BYTES_PER_TASK", 400_000)
    text = "key,text\n" + "".join(f'{n},"a\n{"b" * 250}"\n' for n in range(5000)) + "last,é\n"
    rows = sorted(read(text.encode("cp1252")), key=lambda row: row["place"])
    assert [(row["place"], row["key"]) for row in rows[:-1]] == [
        (2 + 2 * n, str(n)) for n in range(5000)
    ]
    assert json.loads(rows[-1]["payload"]) == {"text": "é"}


@pytest.mark.parametrize("title", ["Customer,ACME Ltd", "Sorted by,Customer"])
def test_a_title_that_could_be_the_header_is_refused_until_a_flag_settles_it(read, title):
    text = f"{title}\n\ncustomer,send\n007,2031-03-14\n"
    with pytest.raises(PipelineError, match=r"line 1 or line 3 may be the header.*--header-line"):
        read(text, key="customer")
    for flag in ({"at": "send"}, {"header_line": 3}):
        assert [row["key"] for row in read(text, key="customer", **flag)] == ["007"]


@pytest.mark.parametrize(
    "rest", ["vip|key|eu|b2b,x", "key,AT", '"wallet\nkey, phone",x', "wallet; key; phone; pen,x"]
)
def test_a_row_that_names_the_key_is_not_taken_for_the_header(read, rest):
    rows = read(f"key,sort,country\n1,a,DE\n2,{rest}\n3,a,DE\n")
    assert [(row["key"], row["problem"]) for row in rows] == [(key, None) for key in "123"]


def test_a_null_partition_is_null_and_a_variant_is_refused(read, tmp_path):
    (folder := tmp_path / "rows" / "country=__HIVE_DEFAULT_PARTITION__").mkdir(parents=True)
    pq.write_table(pa.table({"key": ["a"]}), folder / "part")
    assert json.loads(read(None, "rows")[0]["payload"]) == {"country": None}

    variants = [[{"metadata": b"\1", "value": b"\0"}]]
    pq.write_table(pa.table({"key": ["a"], "details": variants}), folder / "part")
    with pytest.raises(InvalidArgument, match="VARIANT"):
        read(None, "rows")


def test_flags_say_what_columns_hold(read):
    [row] = read("key,n,ok,zip,p\na,1.5,TRUE,01,-3\n", json_columns=("N", "ok"), priority="p")
    assert json.loads(row["payload"]) == {"n": 1.5, "ok": True, "zip": "01"}
    assert (row["priority"], row["due_ms"]) == (-3, None)
    Queue("mail", serializer=Text())
    assert read("key,payload\na,{hello\n")[0]["payload"] == b"{hello"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b",2031-01-01,x", "The key is empty"),
        (b"k" * 201 + b",2031-01-01,x", "The key is too long"),
        (b"1.23457E+15,2031-01-01,x", "rounded by a spreadsheet"),
        (b"Total,,12", "The time is empty"),
        (b"b,1969-01-01,x", "out of range"),
        (b"b,2031-01-01,x,y", "has 4 cells"),
        (b'b,2031-01-01,"{""a"": 1"', "is not JSON"),
        (b"b,2031-01-01,\xe9", "0xe9 does not fit"),
        (b"key,at,name", "repeats the header"),
    ],
)
def test_a_bad_row_has_its_line_and_reason(read, line, problem):
    good, bad = read("key,at,name\na,2031-01-01,Zoë\n".encode() + line)
    assert (good["problem"], bad["place"], bad["is_fatal"]) == (None, 3, False)
    assert problem in bad["problem"]


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, {}, "no such file"),
        ("", {}, "is empty"),
        ("id,at\n1,2031-01-01\n", {}, r"\['id', 'at'\].* --key"),
        ("key,when\n1,2031-01-01\n", {"at": "at"}, "no column 'at'.* --at"),
        ("key,Name,name\n", {}, "two columns named 'name'"),
        ('key,name\na,"open\nb,shut\n', {}, "line 2 has a quote that is not closed"),
        ("key,name\na,Привет\n".encode("cp1251"), {}, "--encoding"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
        (b"PAR1 and no more", {}, "Parquet"),
        ('[{"key": 1}]', {"format": "jsonl"}, "one JSON document"),
    ],
)
def test_a_bad_file_is_refused_before_spark_starts(read, content, flags, cause):
    with pytest.raises(PipelineError, match=cause):
        read(content, **flags)


@pytest.mark.parametrize(
    "text",
    [
        *("2031-03-14 21:30", "2031-03-14T21:30:00.000", "2031/3/14 21:30", "20310314T213000"),
        *("14/03/2031 21:30", "3/14/2031 9:30 PM", "14.03.2031, 21:30", "14-Mar-31 21:30"),
        *("March 14th, 2031 at 9:30\u202fp.m.", "Fri, 14 Mar 2031 16:00:00 GMT"),
        *("2031-03-14T16:00Z", "2031-03-14 17:00:00+01", "2031-03-14 11:00 -0500"),
        *("2031-03-14 5pm Europe/Berlin", "1931270400", "1931270400000"),
    ],
)
def test_spellings_of_one_moment(text):
    assert times.parse(text, "Asia/Kolkata", None) == datetime(2031, 3, 14, 16, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "cannot be read") for text in ("2026", "12:30", "2031-02-30", "March 2031")),
        ("2031-03-30 02:30", "never comes in Europe/Berlin"),
        ("2031-10-26 02:30", "comes twice in Europe/Berlin"),
        ("2031-03-14 09:30 IST", "as an offset"),
        ("47921.4", "serial number"),
    ],
)
def test_what_is_no_one_moment_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        times.parse(text, "Europe/Berlin", None)


@pytest.mark.parametrize("text", ["03/04/2027", "03-04-2027", "3/4/27"])
def test_the_order_of_day_and_month_is_never_guessed(text):
    with pytest.raises(BadFile, match="--date-order"):
        times.parse(text, "UTC", None)
    assert [times.parse(text, "UTC", order).month for order in ("dmy", "mdy")] == [4, 3]


def test_dots_with_the_month_first_need_the_flag():
    with pytest.raises(BadFile, match="--date-order"):
        times.parse("03.14.2027", "UTC", None)


def test_a_column_gives_the_group_only_if_it_is_named(read):
    content = "key,group,name\na,007,Ada\nb,,Bo\n"

    def found(**flags):
        return [(row["group"], json.loads(row["payload"])) for row in read(content, **flags)]

    assert found()[0] == (None, {"group": "007", "name": "Ada"})
    assert found(group="Group") == [("007", {"name": "Ada"}), (None, {"name": "Bo"})]
    [row] = read('{"key": "a", "shop": [1]}', group="shop")
    assert row["problem"] == "The group [1] is neither text nor a whole number."
    with pytest.raises(PipelineError, match=r"no column 'shop'.* --group"):
        read(content, group="shop")
