from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import asdict
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError

from ...campaigns.memory import SHARED_MEMORY_DAYS, Terms
from ...campaigns.publishing import WriteCounts
from ..base import counted, names
from . import Result
from .preview import lines_of, skipped
from .reading import KEY_WARNINGS, ReadingCommand, add_reading_arguments, known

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
        from ...spark.timing import Timing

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
