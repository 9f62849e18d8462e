"""What an import shows and asks before it sends, and `cancel`, which takes some of it back."""

import json
import os
import pty
import sys
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import Fail, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.spark.files.layout import Layout
from django_delayqueue.spark.importing.inputs import Files
from django_delayqueue.spark.importing.preview import at_once_warning, unused_column_warnings

pytestmark = pytest.mark.spark

CAMPAIGN = """key;at;city
new;2031-03-14 09:30;Oslo
same;2031-03-14 09:45;Bern
moved;2031-03-14 11:00;Graz
sent;2017-03-14;Pisa
NULL;2031-03-14 09:00;Plzeň
=1+1;someday;Lund
"""


def result(output):
    return json.loads(output.splitlines()[-1])


def keys(rows):
    return sorted(rows.values_list("pKey", flat=True))


def test_the_preview_foretells_the_import(spark, pipeline, tmp_path):
    mail, path, rejects = Queue("mail"), tmp_path / "a.csv", tmp_path / "rejects.csv"
    path.write_text(CAMPAIGN, "utf-8")
    for key in ("same", "moved"):
        mail.offer({"city": "Bern"}, key=key, at=datetime(2031, 3, 14, 4, 15, tzinfo=UTC))
    untouched = DelayedMessage.objects.filter(pKey="same").values().get()

    flags = "--rejects", rejects, "--json", "--accept", "placeholder-key"
    output = pipeline("import", path, "--queue", "mail", *flags)

    expected = {"new": 3, "replaced": 1, "unchanged": 1, "refused": 1}
    expected |= {"at_once": 1, "overdue": 1, "earliest": "2017-03-14T00:00:00+05:30"}
    expected |= {"histogram": {"2031-03-14 09:00": 2, "2031-03-14 11:00": 1}}
    assert result(output).items() >= expected.items()
    assert [sample["key"] for sample in result(output)["samples"]] == ["new", "same", "moved"]
    for text in (
        "3 new, 1 replaced, 1 unchanged, 1 refused.",
        "The earliest is 2017-03-14 00:00:00, and the latest 2031-03-14 11:00:00.",
        "Due at once: 1, with 1 overdue.",
        "2031-03-14 11:00  1  " + "#" * 20 + "\n",
        "key 'moved', due 2031-03-14 11:00:00\n    {'city': 'Graz'}\n",
        f"may stand for a missing value:\n  {path}, line 6: ",
    ):
        assert text in output
    assert DelayedMessage.objects.filter(pKey="same").values().get() == untouched
    assert keys(DelayedMessage.objects) == ["NULL", "moved", "new", "same", "sent"]
    assert rejects.read_text().endswith(",'=1+1;someday;Lund\n")


def test_a_list_cancels_the_messages_of_one_campaign(spark, pipeline, tmp_path):
    mail, stop = Queue("mail"), tmp_path / "stop.csv"
    for name in "ab":
        mail.offer(0, key=f"c/{name}", priority=int(name == "a"))
    DelayedMessage.objects.update(campaign="spring")
    assert mail.poll().key == "c/a"
    mail.offer(0, key="c/other")
    stop.write_text("id,why\na,x\nb,x\nb,y\nother,x\ngone,x\n")
    flags = "--queue", "mail", "--key-template", "c/{id}", "--campaign", "spring", "--json"
    expected = {"cancelled": 2, "running": 1, "not_found": 2, "repeated": 1}
    expected |= {"missed": ["c/other", "c/gone"]}

    assert result(pipeline("cancel", stop, *flags, "--dry-run")).items() >= expected.items()
    assert not ArchivedMessage.objects.exists()
    output = pipeline("cancel", stop, *flags, "--missed", tmp_path / "missed.csv")
    assert result(output).items() >= expected.items()
    assert "Did not find 2 keys in the campaign 'spring': 'c/other', 'c/gone'." in output
    missed = (tmp_path / "missed.csv").read_text().splitlines()
    assert missed == ["key,file,place", f"c/other,{stop},5", f"c/gone,{stop},6"]

    assert keys(ArchivedMessage.objects.filter(outcome="cancelled")) == ["c/a", "c/b"]
    assert keys(DelayedMessage.objects) == ["c/other"]


@pytest.mark.once
def test_on_a_terminal_a_warning_waits_for_a_yes(spark, tmp_path, monkeypatch):
    Queue("mail")
    (path := tmp_path / "a.csv").write_text("key,Send At\na,2031-03-14 09:30\n")
    keyboard, terminal = pty.openpty()
    with (
        open(terminal) as stdin,
        open(os.dup(terminal), "w") as stderr,
        open(keyboard, "r+b", 0) as user,
    ):
        monkeypatch.setattr(sys, "stdin", stdin)

        def run(*flags):
            command = "delayqueue_pipeline", "import", path, "--queue", "mail", *flags
            call_command(*command, stderr=stderr, verbosity=0)

        user.write(b"\n")
        with pytest.raises(CommandError, match="Nothing was imported"):
            run()
        assert not DelayedMessage.objects.exists()
        shown = b""
        while b"[y/N]" not in shown:
            shown += user.read(4096)
        assert b"pass --at 'Send At'" in shown

        user.write(b"yes\n")
        run("--campaign", "first")
        assert keys(DelayedMessage.objects.in_campaign("first")) == ["a"]

        user.write(b"yes\n")
        with pytest.raises(CommandError, match=r"pass --accept other-campaign\.$"):
            run("--campaign", "second", "--noinput", "--accept", "due-at-once")
        assert keys(DelayedMessage.objects.in_campaign("first")) == ["a"]


@pytest.mark.once
def test_an_import_again_reaches_nobody_twice_and_nobody_who_has_left(spark, pipeline, tmp_path):
    mail, path, stop = Queue("mail"), tmp_path / "a.csv", tmp_path / "stop.csv"
    path.write_text("key,n\na,1\nb,1\n")
    stop.write_text("key\nb\n")
    pipeline("import", path, "--queue", "mail")
    pipeline("cancel", stop, "--queue", "mail")
    assert mail.poll().ack()

    with pytest.raises(CommandError, match=r"1 of the keys .*\n.*--skip-finished \(or --resend"):
        pipeline("import", path, "--queue", "mail", "--no-update")
    done = result(pipeline("import", path, "--queue", "mail", "--skip-finished", "--json"))
    assert done.items() >= {"messages": 0, "finished": 1, "left_out": 1}.items()
    assert not mail.messages.exists()

    assert "Skipped: 1 on a cancel list." in pipeline("import", path, "--queue", "mail", "--resend")
    assert keys(mail.messages) == ["a"]


@pytest.mark.once
def test_the_preview_counts_what_a_campaign_remembers(spark, pipeline, tmp_path):
    mail, path = Queue("mail"), tmp_path / "a.csv"
    command = "import", path, "--queue", "mail", "--campaign", "spring", "--json"
    path.write_text("key,text\n" + "".join(f"{key},teh\n" for key in "afbcd"))
    pipeline(*command)
    for priority, key in enumerate("bfa", 1):
        mail.messages.filter(pKey=key).prioritize(priority)
    assert mail.poll().ack()
    assert mail.poll().fail(Fail("The address is unknown."))
    assert mail.poll().key == "b"
    mail.cancel("c")
    call_command("delayqueue", "campaign", "spring", "hold")
    path.write_text("key,text\n" + "".join(f"{key},the\n" for key in "abcdef"))

    output = pipeline(*command)

    assert (
        "1 new, 1 replaced, 0 unchanged, 0 refused.\n"
        "Skipped: 1 finished, 1 among the dead letters, 1 cancelled, 1 running.\n"
        "Held until the hold is lifted: 2."
    ) in output
    expected = {"new": 1, "replaced": 1, "held": 2, "finished": 1, "cancelled": 1, "running": 1}
    assert result(output).items() >= (expected | {"failed": 1}).items()
    assert [sample["key"] for sample in result(output)["samples"]] == ["d", "e"]
    assert keys(mail.messages.held()) == ["d", "e"]
    assert mail.read("d").decoded_payload == {"text": "the"}


@pytest.mark.once
def test_with_nobody_to_ask_each_warning_needs_its_own_flag(spark, pipeline, tmp_path):
    (path := tmp_path / "a.csv").write_text("key,Send At\n7.0,2031-06-01 09:00\nTotal,\n")
    with pytest.raises(CommandError) as refusal:
        pipeline("import", path, "--queue", "mial", "--noinput", "--accept", "odd-key")
    assert str(refusal.value).endswith(
        "pass --accept due-at-once, and --accept total-row, and --accept undeclared-queue."
    )
    assert not DelayedMessage.objects.exists()


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("date,time\n2031-03-14,09:30", {"at": "date"}, ["unused-time"]),
        ("at,Hour\n14.03.2031,9 pm", {}, ["unused-time"]),
        ("date,time\n2031-03-14,09:30", {"at": "date,time"}, []),
        ("at,opens\n2031-03-14 08:00,09:30", {}, []),
        ("at,where\n2031-03-14 08:00,Asia/Tokyo", {}, ["unused-zone"]),
        ("n,Time Zone\n1,EST", {"all_at": "2031-03-14 08:00"}, ["unused-zone"]),
        ("at,where\n2031-03-14 08:00,Asia/Tokyo", {"tz_column": "where"}, []),
        ("at,where\n2031-03-14T08:00Z,Asia/Tokyo", {}, []),
        ("at,change\n2031-03-14 08:00,+1", {}, []),
        ("n,where\n1,Asia/Tokyo", {}, []),
    ],
)
def test_an_unused_column_of_hours_or_zones_is_a_warning(tmp_path, text, flags, expected):
    (path := tmp_path / "a.csv").write_text("key," + text.replace("\n", "\na,"))
    source = Files([str(path)], Layout("UTC", **flags))
    assert list(dict(unused_column_warnings(source))) == expected


@pytest.mark.once
@pytest.mark.parametrize(
    ("cell", "flags", "advice"),
    [
        ("03/04/2031", {}, "pass --at 'When'"),
        ("14 mars 2031 09:30", {}, "pass --at 'When'"),
        ("2017-03-14", {"at": "when"}, "Their times in 'When' have passed."),
        ("Ada", {"all_at": "2017-03-14"}, "The time '2017-03-14' has passed."),
        ("4155550123", {}, None),
        ("Ada", {}, None),
    ],
)
def test_a_column_that_looks_like_times_is_named(tmp_path, cell, flags, advice):
    (path := tmp_path / "a.csv").write_text(f"key,When\na,{cell}\n")
    warning = at_once_warning(Files([str(path)], Layout("UTC", **flags)))
    assert advice in warning if advice else warning is None


@pytest.mark.once
def test_a_log_in_ascii_does_not_stop_an_import(spark, tmp_path):
    mail = Queue("mail")
    (path := tmp_path / "a.csv").write_text("key,name\na,Zoë\n", "utf-8")
    with open(log := tmp_path / "log", "w", encoding="ascii") as stdout:
        call_command("delayqueue_pipeline", "import", str(path), "--queue", "mail", stdout=stdout)
    assert "{'name': 'Zo\\xeb'}" in log.read_text()
    assert mail.read("a").decoded_payload == {"name": "Zoë"}
