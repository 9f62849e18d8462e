from argparse import ArgumentParser

from ...campaigns.memory import Terms
from ..base import counted
from . import Result
from .reading import KEY_WARNINGS, ReadingCommand, add_reading_arguments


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
