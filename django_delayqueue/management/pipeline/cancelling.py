from argparse import ArgumentParser

from ..output import counted
from . import Result
from .reading import ReadingCommand, add_reading_arguments


class Cancel(ReadingCommand):
    help = (
        "Cancel the messages whose keys are in some files or a table, such as a suppression list."
    )
    keys_only = True
    nothing_done = "Nothing was cancelled."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_reading_arguments(parser)
        parser.add_argument("--campaign", metavar="NAME", help="cancel only messages of this one")

    def handle(self) -> Result:
        from ...spark.importing.cancelling import cancel

        campaign, is_dry = self.options["campaign"], self.options["dry_run"]
        with self.checked_rows() as (rows, _):
            rows.refuse_or_reject(self.options["rejects"])
            self.progress(f"Looking for {counted(rows.good, 'key')}")
            keys, connections = rows.good_rows, self.connections
            done = cancel(
                keys, self.queue, campaign=campaign, connections=connections, dry_run=is_dry
            )
            warnings = rows.warnings()
            if rows.good and done.not_found == rows.good:
                [(key,)] = keys.orderBy("file", "place").select("key").limit(1).collect()
                warnings.append(
                    f"None of the keys was found. The first is {key!r}. They have to be just as "
                    "they were imported, with any --key-template."
                )
        for warning in warnings:
            self.warn(warning)
        verb = "Would cancel" if is_dry else "Cancelled"
        self.say(f"{verb} {counted(done.cancelled, 'message')} in {self.queue!r}.")
        if done.running:
            self.say(
                f"Passed over {counted(done.running, 'running message')}, which may yet be retried."
            )
        if done.not_found:
            place = f"the campaign {campaign!r}" if campaign else "the queue"
            self.say(f"Did not find {counted(done.not_found, 'key')} in {place}.")
        self.say_what_was_left(rows)
        counts = {**done._asdict(), "repeated": rows.repeated, "refused": rows.bad}
        return {"queue": self.queue, "dry_run": is_dry, **counts, "warnings": warnings}
