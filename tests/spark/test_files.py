"""What the import's tasks make of a file. They are run here without Spark, which takes long."""

import bz2
import gzip
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from django_delayqueue import InvalidArgument, Queue, Text
from django_delayqueue.core import clock
from django_delayqueue.spark.files import formats, times
from django_delayqueue.spark.files.layout import BadFile
from django_delayqueue.spark.importing import inputs
from django_delayqueue.spark.options import PipelineError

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


def messages(rows):
    assert [row["problem"] for row in rows if row["problem"]] == []
    return [
        (r["key"], f"{clock.to_datetime(r['due_ms']):%Y-%m-%d %H:%M}", json.loads(r["payload"]))
        for r in rows
    ]


SPELLINGS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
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
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "the product's own name for the time": CLEAN.replace(",at,", ",scheduledAt,"),
    "JSON array": "\ufeff [\n" + ",\n".join(LINES) + "]",
    "JSON Lines": "\ufeff" + "\r\n\r\n".join(LINES),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_gives_the_same_messages_however_it_was_saved(read, spelling):
    assert messages(read(SPELLINGS[spelling])) == EXPECTED


def test_compressed_files_and_parquet_give_them_too(read, tmp_path):
    assert messages(read(gzip.compress(CLEAN.encode()), "rows.csv.gz")) == EXPECTED
    assert messages(read(bz2.compress(CLEAN.encode("utf-16")), "ROWS.CSV.BZ2")) == EXPECTED
    local = [datetime(2031, 3, 14, 9, 30), datetime(2031, 4, 25, 18)]
    rows = [
        {"key": key, "at": at, **rest} for (key, _, rest), at in zip(EXPECTED, local, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert messages(read(None, "rows")) == EXPECTED


def test_tasks_share_a_large_file(read, monkeypatch):
    monkeypatch.setattr(inputs, "BYTES_PER_TASK", 400_000)
    text = "key,text\n" + "".join(f'{n},"a\n{"b" * 250}"\n' for n in range(5000)) + "last,é\n"
    rows = sorted(read(text.encode("cp1252"), encoding="cp1252"), key=lambda row: row["number"])
    assert [(row["number"], row["key"]) for row in rows[:-1]] == [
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
        (b"b,2031-01-01,x,y", "the row has 4"),
        (b'b,2031-01-01,"{""a"": 1"', "is not JSON"),
        (b"key,at,name", "repeats the header"),
    ],
)
def test_a_bad_row_has_its_line_and_reason(read, line, problem):
    good, bad = read("key,at,name\na,2031-01-01,Zoë\n".encode() + line)
    assert (good["problem"], bad["number"], bad["is_fatal"]) == (None, 3, False)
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
        ('key,text\n1,"He said \\"hi\\" twice"\n', {}, "--backslash-escapes"),
        (gzip.compress(b"key\n1\n"), {}, "It is compressed"),
        (b"\xd0\xcf\x11\xe0", {}, r"an \.xls workbook"),
        ('[{"key": 1},\n{"key": 2]', {}, "not JSON: .* line 2, character 10"),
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
        *("20310314213000", "203103142130", "20310314160000Z", "2031-03-14T17:00[Europe/Berlin]"),
        *("2031-03-14T17:00+01:00[Europe/Berlin]", "2031-03-14T16:00Z[Europe/Berlin]"),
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
        ("14.03.2031 14:00-16:00", "no zone has the offset -1600"),
        ("2031-03-14 09:00-10:30", "no zone has the offset -1030"),
        ("2031-03-14T09:30+02:00[Europe/Berlin]", r"does not have the offset \+0200"),
        ("2031-03-30T02:30[Europe/Berlin]", "never comes"),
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


def test_replacement_characters_do_not_make_utf_8_another_encoding(read):
    rows = read("key,name\n1,José\n2,M\ufffdller\n3,Bj\ufffdrn\n")
    assert [json.loads(row["payload"])["name"] for row in rows[:2]] == ["José", "M\ufffdller"]


@pytest.mark.parametrize(
    ("encoding", "name", "line"),
    [
        ("cp1251", "Ольга", 2),
        ("shift_jis", "鈴木", 2),
        ("cp1252", "Zoë", 2),
        ("utf-16-le", "Al", 1),
    ],
)
@pytest.mark.parametrize("form", ["key;name\r\n1;%s\r\n", '[\n{"key": 1, "name": "%s"}]'])
def test_another_encoding_is_refused_until_it_is_named(read, form, encoding, name, line):
    data = (form % name).encode(encoding)
    with pytest.raises(PipelineError, match=f"line {line} is not UTF-8.*--encoding cp1252"):
        read(data)
    assert json.loads(read(data, encoding=encoding)[0]["payload"]) == {"name": name}


def test_a_byte_order_mark_outranks_the_flag_and_its_file_is_checked_too(read):
    assert messages(read(CLEAN.encode("utf-8-sig"), encoding="cp1252")) == EXPECTED
    with pytest.raises(PipelineError, match="line 4 is not UTF-16"):
        read(CLEAN.encode("utf-16") + b"9")


def test_one_row_in_another_encoding_far_down_stops_the_import_even_with_rejects(read):
    good = "key,name\n" + "".join(f"{n},Zoë {'x' * 600}\n" for n in range(2000))
    last = read(good.encode() + b"x,J\xe9r")[-1]
    assert last["is_fatal"]
    assert "line 2002 is not UTF-8" in last["problem"]


@pytest.mark.parametrize(
    ("cell", "key", "doubts"),
    [
        ('"=""0007"""', "0007", ""),
        ('="0007"', "0007", ""),
        *[(key, key, "odd-key") for key in ("7.0", "'0008", "\u200b7", "\u202a8\u202c", "a\xa0b")],
        *[(key, key, "total-row") for key in ("Total", "Grand Total:", "SUMME", "Total (2 rows)")],
        ("#N/A", "#N/A", "placeholder-key"),
        *[(key, key, "") for key in ("7.5", "1.0.0", "o'neil", "totally", "summer", "Zoë L")],
    ],
)
def test_a_key_is_the_one_that_people_see_or_gets_a_warning(read, cell, key, doubts):
    [row] = read(f"key,name\n{cell},Ada\n")
    assert (row["key"], row["doubts"]) == (key, doubts)


def test_a_spreadsheets_error_gets_a_warning_if_it_would_be_sent(read):
    text = "key,amount,note\na,#DIV/0!,x\nb,5,#N/A\n"
    assert [row["doubts"] for row in read(text, columns=("amount",))] == ["formula-error", ""]


def test_a_date_and_a_time_of_day_may_be_in_two_columns(read):
    text = "key,Date,time\n1,2031-03-14,09:30\n2,14.03.2031 00:00:00,5 pm\n"
    assert messages(read(text, at="date, time")) == [
        ("1", "2031-03-14 08:30", {}),
        ("2", "2031-03-14 16:00", {}),
    ]
    assert read(text + "3,2031-03-14,\n", at="date,time")[2]["problem"] == "The time is empty."
    assert messages(read('key,"a,b"\n1,2031-03-14\n', at="a,b")) == [("1", "2031-03-13 23:00", {})]


@pytest.mark.parametrize(("last", "month"), [("14/03/2031", "03"), ("03/14/2031", "05")])
def test_a_date_anywhere_in_its_file_settles_the_order(read, tmp_path, last, month):
    (folder := tmp_path / "rows").mkdir()
    many = "".join(f"{n},05/03/2031 09:00\n" for n in range(200))
    (folder / "a.csv").write_text(f"key,at\n{many}last,{last}\n")
    (folder / "b.csv").write_text("key,at\nother,05/03/2031\ndots,06.03.2031\n")
    *settled, other, _ = read(None, "rows")
    assert {due[5:7] for _, due, _ in messages(settled[:-1])} == {month}
    assert other["is_fatal"]


def test_backslashes_escape_only_inside_quotes(read):
    text = 'key,a,b\n1,"say \\"hi\\",\nC:\\\\",\\\\host\\share\n2,"\\"",""\n'
    assert [json.loads(row["payload"]) for row in read(text, backslash_escapes=True)] == [
        {"a": 'say "hi",\nC:\\', "b": "\\\\host\\share"},
        {"a": '"', "b": None},
    ]


def test_a_document_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_DOCUMENT_BYTES", 1 << 20)
    with pytest.raises(PipelineError, match=r"up to 1 MiB unpacked.*JSON Lines"):
        read(gzip.compress(b"[" + b'{"key": 1},' * 100_000 + b"{}]"), "rows.json.gz")


@pytest.mark.parametrize(
    ("text", "order", "doubt"),
    [
        ("13/03/2031", "dmy", None),
        ("03.04.2031", "dmy", None),
        ("Fri, 3/14/2031 9:30 PM", "mdy", None),
        ("03/03/2031", None, None),
        ("14 Mar 2031", None, None),
        ("2031-03-14 09:00-11:00", None, "time-range"),
        ("2031-03-14 09:00-05:00", None, None),
        ("2031-03-14T09:00-11:00", None, None),
    ],
)
def test_a_row_says_what_its_time_took_for_granted(read, text, order, doubt):
    [row] = read(f'key,at\na,"{text}"\n')
    assert (row["problem"], row["date_order"], row["doubts"]) == (None, order, doubt or "")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"key\n{name}\n")


def test_a_glob_matches_files_and_folders(read, tmp_path):
    touch(tmp_path, "a.csv", "b.csv", "c.txt", "_d.csv", "~$e.csv", "x/shop=1/f.csv", "x/shop=2/g")
    assert [row["key"] for row in read(None, "*.csv")] == ["a.csv", "b.csv"]
    assert [row["payload"] for row in read(None, "x/shop=[2-9]")] == [b'{"shop":"2"}']
    assert [row["key"] for row in read(None, "?/*/*.csv")] == ["x/shop=1/f.csv"]
    for pattern, cause in ("*.tsv", "matches it as a glob"), ("**/*.csv", r"cannot have \*\*"):
        with pytest.raises(PipelineError, match=cause):
            read(None, pattern)


@pytest.mark.parametrize(
    "path", ["", "t", "t/data", "t/data/day=1", "t/data/*/*", "t/data/day=1/a"]
)
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_no_part_of_a_table_with_a_log_is_read_as_files(read, tmp_path, path, log, name):
    touch(tmp_path / "t", "data/day=1/a", log)
    with pytest.raises(PipelineError, match=f"/t is a table of {name}.*--table"):
        read(None, path)


def test_of_a_streams_output_only_the_committed_files_are_read(read, tmp_path):
    touch(tmp_path / "out", "part-1", "part-2", "_spark_metadata/0")
    (tmp_path / "out/_spark_metadata/0").write_text('v1\n{"path":"file:///moved/part-2"}\n')
    assert [row["key"] for row in read(None, "out")] == ["part-2"]


@pytest.mark.parametrize(
    "content", ["key,p\na,2.0\nb,2.5\n", '{"key":"a","p":2.0}\n{"key":"b","p":2.5}']
)
def test_a_whole_priority_may_have_a_point(read, content):
    whole, broken = read(content, priority="p")
    assert whole["priority"] == 2
    assert "must be a whole number" in broken["problem"]
