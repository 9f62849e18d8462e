"""What `import` and `cancel` share: the flags that say what to read, and reading it."""

import codecs
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError

from ... import db
from ...campaigns.memory import SHARED_MEMORY_DAYS, Terms
from ...campaigns.publishing import WriteCounts
from ...core import clock, registry, validation
from ...db.store import Store
from ..base import counted, names, positive_int, printable, table
from . import Result, Subcommand

if TYPE_CHECKING:
    from ...spark.files.layout import Layout
    from ...spark.importing.checker import Checker
    from ...spark.importing.checking import CheckedRows
    from ...spark.importing.preview import Preview


FORMATS = ["csv", "jsonl", "json", "parquet", "xlsx"]
KEY_WARNINGS = ["undeclared-queue", "placeholder-key", "total-row", "odd-key"]


def known(look_up: Callable[[str], object], expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            look_up(text)
        except (LookupError, OSError, ValueError):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}") from None
        return text

    return check


def add_reading_arguments(parser: ArgumentParser, warnings: Sequence[str]) -> None:
    add = parser.add_argument
    add("path", nargs="*", metavar="PATH", help="a file, a folder of them, or a glob")
    add("--table", metavar="NAME", help="instead of PATH, a table of Spark's catalog")
    add("--queue", required=True, metavar="NAME")
    keys = parser.add_mutually_exclusive_group().add_argument
    keys("--key", default="key", metavar="COLUMN", help="the keys (default: key)")
    keys("--key-template", metavar="TEXT", help="keys from columns, like spring/{shop}/{customer}")
    add("--dry-run", action="store_true", help="show what would happen, and change nothing")
    add("--rejects", metavar="PATH", help="list bad rows in this CSV file, and go on with the rest")
    add("--connections", type=positive_int, default=4, metavar="N", help="at most (default: 4)")
    add(
        "--accept",
        action="append",
        choices=warnings,
        metavar="WARNING",
        help=f"go on despite this one; may be repeated. One of {', '.join(warnings)}",
    )
    add(
        "--noinput",
        "--no-input",
        action="store_false",
        dest="interactive",
        help="never ask: stop at a warning that no flag accepts",
    )

    add = parser.add_argument_group("how the file is written").add_argument
    add("--format", choices=FORMATS, help="default: by the contents")
    add(
        "--encoding",
        type=known(codecs.lookup, "an encoding like cp1251"),
        help="of a file with no byte-order mark (default: UTF-8; Excel's is often cp1252)",
    )
    add("--header-line", type=positive_int, metavar="N", help="default: by the contents")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    add("--hidden", choices=["skip", "include"], help="a sheet's hidden rows and columns")
    add("--backslash-escapes", action="store_true", help='CSV with \\" for a quote, as from Spark')


class ReadingCommand(Subcommand):
    keys_only = False
    nothing_done = ""

    def layout_flags(self) -> dict[str, Any]:
        from ...spark.files.layout import KeyTemplate

        same = "key", "format", "encoding", "header_line", "sheet", "hidden", "backslash_escapes"
        template = self.options["key_template"]
        return {name: self.options[name] for name in same} | {
            "tz": settings.TIME_ZONE,
            "key_template": None if template is None else KeyTemplate(template),
        }

    @property
    def queue(self) -> str:
        return validation.name(self.options["queue"])

    @property
    def connections(self) -> int:
        is_single = db.server(Store.of(self.queue).connection).single_writer
        return 1 if is_single else int(self.options["connections"])

    @contextmanager
    def checked_rows(self) -> Iterator[tuple["CheckedRows", "Checker"]]:
        """Whatever can be refused without Spark is, since Spark takes a while to start."""
        from ...spark.files.layout import Layout
        from ...spark.importing import checking, inputs
        from ...spark.importing.checker import Checker
        from ...spark.project import Project

        options, project = self.options, Project.capture()
        project.require_plain(self.queue)
        self._require_usable(Store.of(self.queue).require_keys())
        layout, spark = Layout(**self.layout_flags()), None
        source: inputs.Input
        if options["table"] is None:
            source = inputs.Files(options["path"], layout)
        else:
            spark = self.session()
            source = inputs.Table(spark, options["table"], layout, keys_only=self.keys_only)
        for name in ("rejects", "missed"):
            checking.require_not_input(f"--{name}", options.get(name), source)
        self.progress(f"Reading {source}")
        spark = spark or self.session()
        checker = Checker(project, self.queue, source.layout, clock.now_ms(), self.keys_only)
        self.progress("Checking every row")
        with checking.checked(spark, source, checker, self.nothing_done) as rows:
            yield rows, checker

    def _require_usable(self, store: Store) -> None:
        if bool(self.options["path"]) == (self.options["table"] is not None):
            raise CommandError("Name what to read: either a PATH, or a table with --table.")
        if self.options["campaign"] is not None:
            validation.campaign(self.options["campaign"])

    def warn(self, found: Mapping[str, str]) -> dict[str, str]:
        """Print the warnings, and return the text of each by its name."""
        from ...spark.writer import undeclared

        warnings = dict(found)
        if self.queue not in registry.declared:
            warnings["undeclared-queue"] = undeclared(self.queue, registry.declared)
        for text in warnings.values():
            self.command.stderr.write(f"Warning: {text}", self.command.style.WARNING)
        return warnings

    def flag_for(self, warning: str) -> str:
        return f"--accept {warning}"

    def require_accepted(self, warnings: Mapping[str, str]) -> None:
        """Stop, unless a flag or the person at the terminal accepts each warning."""
        left = [name for name in warnings if name not in (self.options["accept"] or ())]
        if not left:
            return
        flags, stderr = ", and ".join(map(self.flag_for, left)), self.command.stderr
        if self.options["dry_run"]:
            self.say(f"To go on despite the warnings, a real run needs {flags}.")
            return
        if self.options["interactive"] and sys.stdin and sys.stdin.isatty() and stderr.isatty():
            stderr.write("Go on all the same? [y/N] ", str, ending="")
            stderr.flush()
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                return
        reasons = [f"{warnings[name].splitlines()[0].rstrip(':.')}." for name in left]
        advice = f"To go on all the same, pass {flags}."
        raise CommandError("\n".join([self.nothing_done, *reasons, advice]))

    def say_what_was_left(self, rows: "CheckedRows") -> None:
        if rows.repeated:
            self.say(f"Passed over {counted(rows.repeated, 'repeated row')}.")
        if rows.bad:
            self.say(f"Rejected {counted(rows.bad, 'row')}: see {self.options['rejects']}.")


# JOINED An import's preview, as text.

LONGEST_BAR = 40
SKIPPED = {
    "finished": "finished",
    "failed": "among the dead letters",
    "cancelled": "cancelled",
    "running": "running",
    "left_out": "on a cancel list",
    "superseded": "offered by others meanwhile",
}


def skipped(counts: Mapping[str, Any]) -> Iterator[str]:
    if found := [f"{counts[name]:,} {why}" for name, why in SKIPPED.items() if counts.get(name)]:
        yield f"Skipped: {', '.join(found)}."


def lines_of(preview: "Preview", layout: "Layout") -> Iterator[str]:
    yield (
        f"{preview.new:,} new, {preview.replaced:,} replaced, {preview.unchanged:,} unchanged, "
        f"{preview.refused:,} refused."
    )
    yield from skipped(asdict(preview))
    if preview.held:
        yield f"Held until the hold is lifted: {preview.held:,}."
    if preview.new or preview.replaced:
        yield from _times(preview, layout)
    if preview.samples:
        yield "\nAs the handler will get them:"
        yield from map(_sample, preview.samples)


def _times(preview: "Preview", layout: "Layout") -> Iterator[str]:
    if preview.earliest is None:
        yield "Every message is due at once, since neither --at nor --all-at was given."
        return
    source = f" from the column {layout.at!r}," if layout.at else ""
    yield f"\nDue times,{source} shown in {preview.tz}:"
    yield f"  The earliest is {_time(preview.earliest)}, and the latest {_time(preview.latest)}."
    overdue = f", with {preview.overdue:,} overdue" if preview.overdue else ""
    yield f"  Due at once: {preview.at_once:,}{overdue}."
    if bars := preview.histogram:
        scale = LONGEST_BAR / max(bars.values())
        rows = [["", label, f"{n:,}", "#" * math.ceil(n * scale)] for label, n in bars.items()]
        yield table(rows, right=[2])


def _sample(sample: dict[str, Any]) -> str:
    facts = [f"key {sample['key']!r}", f"due {_time(sample['due'])}"]
    facts += [f"{name} {sample[name]!r}" for name in ("priority", "group") if sample[name]]
    return f"  {', '.join(facts)}\n    {printable(sample['payload'])}"


def _time(moment: datetime | None) -> str:
    return "at once" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}"


WARNINGS = [
    *KEY_WARNINGS,
    *("other-campaign", "due-at-once", "unused-time", "unused-zone", "time-range"),
]


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = map(str.strip, text.rpartition("="))
    if not (old and new):
        raise ArgumentTypeError(f"expected COLUMN=FIELD, not {text!r}")
    return old, new


class Import(ReadingCommand):
    help = "Show what the rows of some files or of a table would send, and offer them to a queue."
    nothing_done = "Nothing was imported."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_reading_arguments(parser, WARNINGS)
        add = parser.add_argument
        add(
            "--campaign",
            metavar="NAME",
            help="remembers its keys, and lets you hold or cancel them",
        )
        add("--no-update", action="store_true", help="leave keys that are in the queue as they are")
        add = parser.add_mutually_exclusive_group().add_argument
        add(
            "--skip-finished", action="store_true", help="skip keys that have been imported and run"
        )
        add("--resend", action="store_true", help="send such keys again")

        when = parser.add_argument_group("when each message is due")
        add = when.add_mutually_exclusive_group().add_argument
        add(
            "--at",
            metavar="COLUMN",
            help="the due times, or DATE,TIME (default: scheduled_at or at)",
        )
        add("--all-at", metavar="TIME", help="one time for all, like '2027-03-14 09:00'")
        add = when.add_argument
        add(
            "--tz",
            type=known(ZoneInfo, "a zone like Europe/Berlin"),
            metavar="ZONE",
            help="of times that name none (default: TIME_ZONE)",
        )
        add("--tz-column", metavar="COLUMN", help="each row's own zone")
        add("--date-order", choices=["dmy", "mdy"], help="how to read 03/04/2027")
        add("--spread", metavar="LENGTH", help="delay each by up to so long, like 4h, by its key")
        add("--quiet-hours", metavar="FROM-TO", help="when none is due, like 21:00-08:00")

        add = parser.add_argument_group("what each message holds").add_argument
        add("--priority", metavar="COLUMN", help="the priorities (default: 0 for all)")
        add("--group", metavar="COLUMN", help="the groups (default: none has a group)")
        add("--payload", metavar="COLUMN", help="whole payloads (default: the other columns)")
        add("--columns", metavar="A,B", help="the payload's fields (default: the other columns)")
        add(
            "--rename",
            type=_renaming,
            action="append",
            metavar="COLUMN=FIELD",
            help="a field's name in the payload; may be repeated",
        )
        add("--keep-names", action="store_true", help="name fields just as the header does")
        add("--json-columns", metavar="A,B", help="CSV columns that hold numbers or booleans")

    def layout_flags(self) -> dict[str, Any]:
        from ...spark.files import times
        from ...spark.files.layout import Timing

        options = self.options
        if options["payload"] and (options["columns"] or options["rename"]):
            raise CommandError(
                "--payload takes whole payloads, so it has no --columns or --rename."
            )
        tz = options["tz"] or (None if options["tz_column"] else settings.TIME_ZONE)
        if options["all_at"] is not None:
            try:
                times.parse(options["all_at"], tz or "UTC", options["date_order"])
            except ValueError as error:
                raise CommandError(f"--all-at: {error}") from None
        same = "at", "all_at", "tz_column", "date_order", "priority", "group", "payload"
        return super().layout_flags() | {
            **{name: options[name] for name in (*same, "keep_names")},
            **{name: tuple(names(options[name])) for name in ("columns", "json_columns")},
            "tz": tz,
            "timing": Timing.parse(options["spread"], options["quiet_hours"]),
            "rename": tuple(options["rename"] or ()),
        }

    def handle(self) -> Result:
        from ...spark.importing.preview import preview
        from ...spark.importing.writing import offer

        options, is_dry = self.options, self.options["dry_run"]
        campaign = options["campaign"]
        terms = Terms("offer", campaign, not options["no_update"], True, options["resend"])
        with self.checked_rows() as (rows, checker):
            self.progress("Comparing with the queue")
            found = preview(rows, checker, terms, self.connections)
            self.say("\n".join(lines_of(found, checker.layout)) + "\n\n")
            before = found.finished + found.failed + found.cancelled + found.running
            if before and not (campaign or options["skip_finished"]):
                found.warnings["finished"] = (
                    f"{before:,} of the keys came in an import of the last {SHARED_MEMORY_DAYS} "
                    "days, and have run, failed or been cancelled. They would be skipped."
                )
            warnings = self.warn(found.warnings)
            rows.refuse_or_reject(options["rejects"])
            self.require_accepted(warnings)
            result: Result = asdict(found) | {"warnings": list(warnings.values())}
            if rows.good and not is_dry:
                self.progress(f"Offering {counted(rows.good, 'row')}")
                result = self._corrected(result, offer(rows, self.queue, terms, self.connections))
        messages = result["new"] + result["replaced"] + result["unchanged"]
        verb = "Would offer" if is_dry else "Offered"
        self.say(f"{verb} {counted(messages, 'message')} to {self.queue!r}.")
        for line in () if is_dry else skipped(result):
            self.say(line)
        self.say_what_was_left(rows)
        counts = {"messages": messages, "repeated": rows.repeated}
        return {"queue": self.queue, "dry_run": is_dry, **counts, **result}

    def flag_for(self, warning: str) -> str:
        if warning == "finished":
            return "--skip-finished (or --resend, to send them again)"
        return super().flag_for(warning)

    def _corrected(self, foreseen: Result, done: WriteCounts) -> Result:
        """Put in what really happened, since workers have gone on since the preview."""
        if done.refused:
            self.say(f"The table refused {counted(done.refused, 'row')}: see its dead letters.")
        same = "new", "replaced", "unchanged", "held", "running", "left_out", "superseded"
        cancelled = min(foreseen["cancelled"], done.finished)
        failed = min(foreseen["failed"], done.finished - cancelled)
        return foreseen | {
            **{name: getattr(done, name) for name in same},
            "finished": done.finished - cancelled - failed,
            "failed": failed,
            "cancelled": cancelled,
            "refused": foreseen["refused"] + done.refused,
        }


class Cancel(ReadingCommand):
    help = "Cancel the keys in some files or a table, and keep them out of later imports."
    keys_only = True
    nothing_done = "Nothing was cancelled."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_reading_arguments(parser, KEY_WARNINGS)
        add = parser.add_argument
        add("--campaign", metavar="NAME", help="cancel and keep out the keys of this one only")
        add("--once", action="store_true", help="do not remember the keys")
        add("--missed", metavar="PATH", help="list the keys that are not queued in this CSV file")

    def handle(self) -> Result:
        from ...spark.importing.writing import matches, write

        options, queue = self.options, self.queue
        campaign, is_dry, is_once = options["campaign"], options["dry_run"], options["once"]
        with self.checked_rows() as (rows, _):
            warnings = self.warn(rows.warnings())
            rows.refuse_or_reject(options["rejects"])
            self.require_accepted(warnings)
            self.progress(f"Looking for {counted(rows.good, 'key')}")
            with matches(rows, queue, campaign=campaign, connections=self.connections) as found:
                cancelled = found.waiting + (0 if is_once else found.running)
                missed = found.first_missed()
                if options["missed"]:
                    found.write_missed(options["missed"])
            if rows.good and not is_dry:
                keys = rows.good_rows.select("key").coalesce(self.connections)
                terms = Terms("cancel", campaign, remember=not is_once)
                cancelled = write(keys, queue, terms).cancelled
        # One that was waiting a moment ago, and was not cancelled, has started since.
        running = found.running + max(found.waiting - cancelled, 0)
        remembered = 0 if is_once else rows.good
        place = f"the campaign {campaign!r}" if campaign else "the queue"
        verb = "Would cancel" if is_dry else "Cancelled"
        self.say(f"{verb} {counted(cancelled, 'message')} in {queue!r}.")
        if running and not is_once:
            self.say(f"That includes {counted(running, 'running message')}, perhaps too late.")
        elif running:
            self.say(
                f"Passed over {counted(running, 'running message')}, which may yet be retried."
            )
        if missed:
            more = ", ..." if found.not_found > len(missed) else "."
            self.say(
                f"Did not find {counted(found.not_found, 'key')} in {place}: "
                f"{', '.join(map(repr, missed))}{more}\nKeys must match exactly, in case and "
                "leading zeros too. --missed PATH lists all that were not found."
            )
        if remembered:
            verb = "would" if is_dry else "will"
            self.say(f"Later imports to {place} {verb} leave out {counted(remembered, 'key')}.")
        self.say_what_was_left(rows)
        return {
            "queue": queue,
            "dry_run": is_dry,
            "cancelled": cancelled,
            "running": running,
            "not_found": found.not_found,
            "missed": missed,
            "remembered": remembered,
            "repeated": rows.repeated,
            "refused": rows.bad,
            "warnings": list(warnings.values()),
        }
