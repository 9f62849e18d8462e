"""PySpark is imported late here, so that --help works without it."""

import codecs
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import BaseCommand, CommandError

from ...core import clock, registry
from ...exceptions import DelayQueueError
from ...models import HourlyStatistic
from ...storage.store import Store
from ..arguments import names, positive_int
from ..output import table
from ..readiness import require_migrated

ROWS_SHOWN = 24
HISTORY_STEPS = {
    "export": "Copy finished messages to Parquet, then prune those that are past `keep`.",
    "stats": "Compute the hourly statistics from Parquet and the archive.",
    "run": "export, then stats.",
}


def _known(look_up: Callable[[str], object], expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            look_up(text)
        except (LookupError, OSError, ValueError):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}") from None
        return text

    return check


class Command(BaseCommand):
    help = "Import files into a queue, export history to Parquet, and compute statistics, on Spark."

    def add_arguments(self, parser: ArgumentParser) -> None:
        steps = parser.add_subparsers(dest="step", required=True)
        text = "Offer the rows of CSV, JSON Lines or Parquet files to a queue."
        self._add_import_arguments(steps.add_parser("import", help=text, description=text))
        for name, text in HISTORY_STEPS.items():
            step = steps.add_parser(name, help=text, description=text)
            step.add_argument("folder", metavar="DIR", help="any path that Spark can write")
        for step in steps.choices.values():
            cluster = step.add_mutually_exclusive_group()
            cluster.add_argument("--master", metavar="URL", help="default: local[*]")
            cluster.add_argument("--remote", metavar="URL", help="a Spark Connect server")

    def _add_import_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("path", metavar="PATH", help="a file, or a folder of them")
        add("--queue", required=True, metavar="NAME")
        add("--key", default="key", metavar="COLUMN", help="the keys (default: key)")
        add("--at", metavar="COLUMN", help="the due times (default: scheduled_at or at, else now)")
        add(
            "--tz",
            type=_known(ZoneInfo, "a zone like Europe/Berlin"),
            metavar="ZONE",
            help="of times that name none (default: TIME_ZONE)",
        )
        add("--date-order", choices=["dmy", "mdy"], help="how to read 03/04/2027")
        add("--priority", metavar="COLUMN", help="the priorities (default: 0 for all)")
        add("--group", metavar="COLUMN", help="the groups (default: none has a group)")
        add("--payload", metavar="COLUMN", help="whole payloads (default: the other columns)")
        add("--json-columns", metavar="A,B", help="CSV columns that hold numbers or booleans")
        add("--format", choices=["csv", "jsonl", "parquet"], help="default: by the contents")
        add(
            "--encoding",
            type=_known(codecs.lookup, "an encoding like cp1251"),
            help="default: UTF-8, UTF-16 or Windows-1252, by the contents",
        )
        add("--header-line", type=positive_int, metavar="N", help="default: by the contents")
        add("--rejects", metavar="PATH", help="list bad rows in this CSV file, and import the rest")
        add("--no-update", action="store_true", help="leave keys that are in the queue as they are")
        add("--connections", type=positive_int, default=4, metavar="N", help="at most (default: 4)")
        add("--dry-run", action="store_true", help="check every row, and offer none")

    def handle(self, *args: Any, **options: Any) -> None:
        self.options, self.started = options, time.monotonic()
        try:
            from ...spark.sessions import plain_errors

            queues = [*registry.kinds.values(), options.get("queue") or "default"]
            require_migrated(map(Store.of, queues))
            with plain_errors():
                if options["step"] == "import":
                    self._import(options)
                else:
                    self._history(options["step"], options["folder"])
        except DelayQueueError as error:
            raise CommandError(str(error)) from error

    def _progress(self, text: str) -> None:
        if self.options["verbosity"]:
            self.stderr.write(f"[{time.monotonic() - self.started:4.0f} s] {text}", str)

    def _session(self) -> Any:
        from ...spark import session

        self._progress("Starting Spark")
        return session(master=self.options["master"], remote=self.options["remote"])

    def _import(self, options: dict[str, Any]) -> None:
        from ...spark.files.layout import Layout
        from ...spark.importing import Import

        same = ("key", "at", "priority", "group", "payload", "date_order", "format", "encoding")
        layout = Layout(
            tz=options["tz"] or settings.TIME_ZONE,
            header_line=options["header_line"],
            json_columns=tuple(names(options["json_columns"])),
            **{name: options[name] for name in same},
        )
        job = Import(options["path"], options["queue"], layout, rejects=options["rejects"])
        self._progress(job.describe())
        if job.queue not in registry.declared:
            self._progress(f"This project declares no queue {job.queue!r}. Is that the name?")
        done = job.run(
            self._session(),
            self._progress,
            dry_run=options["dry_run"],
            can_update=not options["no_update"],
            connections=options["connections"],
        )
        verb = "Would offer" if options["dry_run"] else "Offered"
        self.stdout.write(f"{verb} {done.messages:,} messages to {job.queue!r}.")
        if done.repeated:
            self.stdout.write(f"Passed over {done.repeated:,} rows that repeat an earlier one.")
        if done.rejected:
            self.stdout.write(f"Rejected {done.rejected:,} rows: see {options['rejects']}.")

    def _history(self, step: str, folder: str) -> None:
        from ...spark.export import export
        from ...spark.history import History
        from ...spark.statistics import summarise

        spark = self._session()
        if step == "run":  # before the export fills a folder that was named by mistake
            History(spark, folder).require_earlier_exports()
        if step != "stats":
            exported, pruned = export(spark, folder, self._progress)
            self.stdout.write(f"Exported {exported:,} messages to {folder}, and pruned {pruned:,}.")
        if step != "export":
            self.stdout.write(f"Computed {summarise(spark, folder, self._progress):,} hours.")
            self._show_statistics()

    def _show_statistics(self) -> None:
        newest = list(HourlyStatistic.objects.order_by("-hour", "-queue")[:ROWS_SHOWN])[::-1]
        counts = ("succeeded", "failed", "cancelled", "expired", "retries")
        lines = [["hour (UTC)", "queue", *counts, "late ms p50/95/99", "run ms p50/95/99"]]
        for row in newest:
            hour = clock.EPOCH + clock.to_ms(row.hour) * clock.MILLISECOND
            cells = [f"{hour:%Y-%m-%d %H:%M}", row.queue, *[f"{getattr(row, n):,}" for n in counts]]
            for measure in ("lateness", "runTime"):
                values = [getattr(row, f"{measure}P{percent}") for percent in (50, 95, 99)]
                cells.append("-" if None in values else "/".join(map(str, values)))
            lines.append(cells)
        if newest:
            self.stdout.write(table(lines))
        for queue, errors in {row.queue: row.errors for row in newest if row.errors}.items():
            error, count = errors[0]["error"], errors[0]["count"]
            self.stdout.write(f"Latest commonest error in {queue!r}: {error!r}, {count:,} times.")
        silent = {queue.name for queue in registry.declared.values() if queue.spec.keep_ms == 0}
        for name in sorted(silent | {row.queue for row in newest if not row.keepsSuccesses}):
            self.stdout.write(f"{name!r} keeps no successes, so none is counted: give it a `keep`.")
