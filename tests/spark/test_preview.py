"""What an import shows and asks before it sends, and `cancel`, which takes some of it back."""

import json
import os
import pty
import sys
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.spark.files.layout import Layout
from django_delayqueue.spark.importing.hints import at_once_warning
from django_delayqueue.spark.importing.inputs import Files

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
    path.write_text(CAMPAIGN, "cp1250")
    for key in ("same", "moved", "sent"):
        mail.offer({"city": "Bern"}, key=key, at=datetime(2031, 3, 14, 4, 15, tzinfo=UTC))
    mail.cancel("sent")
    untouched = DelayedMessage.objects.filter(pKey="same").values().get()

    output = pipeline("import", path, "--queue", "mail", "--rejects", rejects, "--json")

    expected = {"new": 3, "replaced": 1, "unchanged": 1, "refused": 1, "finished_before": 1}
    expected |= {"at_once": 1, "overdue": 1, "earliest": "2017-03-14T00:00:00+05:30"}
    expected |= {"histogram": {"2031-03-14 09:00": 2, "2031-03-14 11:00": 1}}
    assert result(output).items() >= expected.items()
    assert [sample["key"] for sample in result(output)["samples"]] == ["new", "same", "NULL"]
    for text in (
        "3 new, 1 replaced, 1 unchanged, 1 refused.",
        "The earliest is 2017-03-14 00:00:00, and the latest 2031-03-14 11:00:00.",
        "Due at once: 1, with 1 overdue.",
        "2031-03-14 11:00  1  " + "#" * 20 + "\n",
        "key 'NULL', due 2031-03-14 09:00:00\n    {'city': 'Plzeò'}\nThe text was read as Windows",
        f"may stand for a missing value:\n  {path}, line 6: ",
    ):
        assert text in output
    assert DelayedMessage.objects.filter(pKey="same").values().get() == untouched
    assert keys(DelayedMessage.objects) == ["NULL", "moved", "new", "same", "sent"]
    assert rejects.read_text().endswith(",'=1+1;someday;Lund\n")


def test_a_list_cancels_the_waiting_messages_of_one_campaign(spark, pipeline, tmp_path):
    mail, stop = Queue("mail"), tmp_path / "stop.csv"
    for name in "ab":
        mail.offer(0, key=f"c/{name}", priority=int(name == "a"))
    DelayedMessage.objects.update(campaign="spring")
    assert mail.poll().key == "c/a"
    mail.offer(0, key="c/other")
    stop.write_text("id,why\na,x\nb,x\nb,y\nother,x\ngone,x\n")
    flags = "--queue", "mail", "--key-template", "c/{id}", "--campaign", "spring", "--json"
    expected = {"cancelled": 1, "running": 1, "not_found": 2, "repeated": 1}

    assert result(pipeline("cancel", stop, *flags, "--dry-run")).items() >= expected.items()
    assert not ArchivedMessage.objects.exists()
    assert result(pipeline("cancel", stop, *flags)).items() >= expected.items()

    assert keys(ArchivedMessage.objects.filter(outcome="cancelled")) == ["c/b"]
    assert keys(DelayedMessage.objects) == ["c/a", "c/other"]


@pytest.mark.once
def test_on_a_terminal_a_warning_waits_for_a_yes(spark, tmp_path, monkeypatch):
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

        user.write(b"no\n")
        run("--campaign", "second", "--noinput")
        assert keys(DelayedMessage.objects.in_campaign("second")) == ["a"]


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
    (path := tmp_path / "a.csv").write_text("key,name\na,Zoë\n", "utf-8")
    with open(log := tmp_path / "log", "w", encoding="ascii") as stdout:
        call_command("delayqueue_pipeline", "import", str(path), "--queue", "mail", stdout=stdout)
    assert "{'name': 'Zo\\xeb'}" in log.read_text()
    assert Queue("mail").read("a").decoded_payload == {"name": "Zoë"}
