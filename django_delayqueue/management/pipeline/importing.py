"""The subcommands that read files or a table: `import` and `cancel`."""

import codecs
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError

from ...core import validation
from ..base import counted, names, positive_int, printable, table
from . import Result, Subcommand

if TYPE_CHECKING:
    from ...spark.files.layout import Layout
    from ...spark.importing.job import Job
    from ...spark.importing.preview import Preview, Sample

FORMATS = ["csv", "jsonl", "json", "parquet", "xlsx"]
KEY_WARNINGS = ["undeclared-queue", "placeholder-key", "total-row", "odd-key"]

ACCEPTED_BY = {"finished": "--skip-finished (or --resend, to send them again)"}
"""The flags for the warnings that --accept does not take."""
LONGEST_BAR = 40
SKIPPED = {
    "finished": "finished",
    "failed": "among the dead letters",
    "cancelled": "cancelled",
    "running": "running",
    "left_out": "on a cancel list",
    "superseded": "offered by others meanwhile",
}

WARNINGS = [
    *KEY_WARNINGS,
    *("other-campaign", "due-at-once", "unused-time", "unused-zone", "time-range", "formula-error"),
]


class ReadingCommand(Subcommand):
    """What `import` and `cancel` share. It is the `Console` of their `Job`."""

    def layout_flags(self) -> dict[str, Any]:
        """Return the fields of a `Layout`."""
        from ...spark.files.layout import KeyTemplate

        same = "key", "format", "encoding", "header_line", "sheet", "hidden", "backslash_escapes"
        template = self.options["key_template"]
        return {name: self.options[name] for name in same} | {
            "tz": settings.TIME_ZONE,
            "key_template": None if template is None else KeyTemplate(template),
        }

    def job(self) -> "Job":
        from ...spark.files.layout import Layout
        from ...spark.importing.job import Job

        options = self.options
        if bool(options["path"]) == (options["table"] is not None):
            raise CommandError("Name what to read: either a PATH, or a table with --table.")
        campaign = options["campaign"]
        return Job(
            console=self,
            queue=validation.name(options["queue"]),
            campaign=None if campaign is None else validation.campaign(campaign),
            paths=options["path"],
            table=options["table"],
            layout=Layout(**self.layout_flags()),
            rejects=options["rejects"],
            most_connections=options["connections"],
            is_dry=options["dry_run"],
        )

    def warn(self, text: str) -> None:
        self.command.stderr.write(f"Warning: {text}", self.command.style.WARNING)

    def require_accepted(self, warnings: Mapping[str, str], nothing_done: str) -> None:
        """Stop, unless a flag or the person at the terminal accepts each warning."""
        left = [name for name in warnings if name not in (self.options["accept"] or ())]
        if not left:
            return
        flags = ", and ".join(ACCEPTED_BY.get(name, f"--accept {name}") for name in left)
        stderr = self.command.stderr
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
        raise CommandError("\n".join([nothing_done, *reasons, advice]))

    def say_what_was_left(self, repeated: int, rejected: int) -> None:
        if repeated:
            self.say(f"Passed over {counted(repeated, 'repeated row')}.")
        if rejected:
            self.say(f"Rejected {counted(rejected, 'row')}: see {self.options['rejects']}.")


class Import(ReadingCommand):
    help = "Show what the rows of some files or of a table would send, and offer them to a queue."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        _add_reading_arguments(parser, WARNINGS)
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
            type=_known(ZoneInfo, "a zone like Europe/Berlin"),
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
        options, job = self.options, self.job()
        figures, repeated, rejected = job.offer(
            self._show,
            can_update=not options["no_update"],
            resend=options["resend"],
            skip_finished=options["skip_finished"],
        )
        if refused := figures["refused"] - rejected:
            self.say(f"The table refused {counted(refused, 'row')}: see its dead letters.")
        messages = figures["new"] + figures["replaced"] + figures["unchanged"]
        verb = "Would offer" if job.is_dry else "Offered"
        self.say(f"{verb} {counted(messages, 'message')} to {job.queue!r}.")
        for line in () if job.is_dry else _skipped(figures):
            self.say(line)
        self.say_what_was_left(repeated, rejected)
        counts = {"messages": messages, "repeated": repeated}
        return {"queue": job.queue, "dry_run": job.is_dry, **counts, **figures}

    def _show(self, preview: "Preview", layout: "Layout") -> None:
        self.say("\n".join(_preview_lines(preview, layout)) + "\n\n")


class Cancel(ReadingCommand):
    help = "Cancel the keys in some files or a table, and keep them out of later imports."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        _add_reading_arguments(parser, KEY_WARNINGS)
        add = parser.add_argument
        add("--campaign", metavar="NAME", help="cancel and keep out the keys of this one only")
        add("--once", action="store_true", help="do not remember the keys")
        add("--missed", metavar="PATH", help="list the keys that are not queued in this CSV file")

    def handle(self) -> Result:
        job, once = self.job(), self.options["once"]
        done = job.cancel(once=once, missed=self.options["missed"])
        scope = f"the campaign {job.campaign!r}" if job.campaign else "the queue"
        verb = "Would cancel" if job.is_dry else "Cancelled"
        self.say(f"{verb} {counted(done.cancelled, 'message')} in {job.queue!r}.")
        running = counted(done.running, "running message")
        if done.running and once:
            self.say(f"Passed over {running}, which may yet be retried.")
        elif done.running:
            self.say(f"That includes {running}, perhaps too late.")
        if done.missed:
            more = ", ..." if done.not_found > len(done.missed) else "."
            self.say(
                f"Did not find {counted(done.not_found, 'key')} in {scope}: "
                f"{', '.join(map(repr, done.missed))}{more}\nKeys must match exactly, in case and "
                "leading zeros too. --missed PATH lists all that were not found."
            )
        if done.remembered:
            verb, keys = "would" if job.is_dry else "will", counted(done.remembered, "key")
            self.say(f"Later imports to {scope} {verb} leave out {keys}.")
        self.say_what_was_left(done.repeated, done.refused)
        return {"queue": job.queue, "dry_run": job.is_dry, **done._asdict()}


def _add_reading_arguments(parser: ArgumentParser, warnings: Sequence[str]) -> None:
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
        type=_known(codecs.lookup, "an encoding like cp1251"),
        help="of a file with no byte-order mark (default: UTF-8; Excel's is often cp1252)",
    )
    add("--header-line", type=positive_int, metavar="N", help="default: by the contents")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    add("--hidden", choices=["skip", "include"], help="a sheet's hidden rows and columns")
    add("--backslash-escapes", action="store_true", help='CSV with \\" for a quote, as from Spark')


def _known(look_up: Callable[[str], object], expected: str) -> Callable[[str], str]:
    """Make a type for argparse that takes any text that `look_up` finds."""

    def check(text: str) -> str:
        try:
            look_up(text)
        except (LookupError, OSError, ValueError):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}") from None
        return text

    return check


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = map(str.strip, text.rpartition("="))
    if not (old and new):
        raise ArgumentTypeError(f"expected COLUMN=FIELD, not {text!r}")
    return old, new


def _preview_lines(preview: "Preview", layout: "Layout") -> Iterator[str]:
    yield (
        f"{preview.new:,} new, {preview.replaced:,} replaced, {preview.unchanged:,} unchanged, "
        f"{preview.refused:,} refused."
    )
    yield from _skipped(asdict(preview))
    if preview.held:
        yield f"Held until the hold is lifted: {preview.held:,}."
    if preview.new or preview.replaced:
        yield from _times(preview, layout)
    if preview.samples:
        yield "\nAs the handler will get them:"
        yield from map(_sample, preview.samples)


def _skipped(counts: Mapping[str, int]) -> Iterator[str]:
    if found := [f"{counts[name]:,} {why}" for name, why in SKIPPED.items() if counts.get(name)]:
        yield f"Skipped: {', '.join(found)}."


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


def _sample(sample: "Sample") -> str:
    facts = [f"key {sample['key']!r}", f"due {_time(sample['due'])}"]
    facts += [f"{name} {value!r}" for name in ("priority", "group") if (value := sample.get(name))]
    return f"  {', '.join(facts)}\n    {printable(sample['payload'])}"


def _time(moment: datetime | None) -> str:
    return "at once" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}"
