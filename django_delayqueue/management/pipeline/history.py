"""`export`, `stats` and `run`."""

from argparse import ArgumentParser
from typing import Any

from ...core import clock, registry
from ...models import HourlyStatistic
from ...status import breakdowns
from ...status.breakdowns import COUNTS, Total
from ..base import counted, table
from . import Result, Subcommand

ROWS_SHOWN = 24
HEADINGS = {
    "campaigns": "campaign",
    "failing_groups": "most failing group",
    "late_groups": "group that ran latest",
    "children": "children of",
}


class HistoryCommand(Subcommand):
    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("folder", metavar="DIR", help="any path that Spark can write")

    def export(self, spark: Any) -> Result:
        from ...spark.history import export

        folder = self.options["folder"]
        exported, pruned = export(spark, folder, self.progress)
        self.say(f"Exported {counted(exported, 'message')} to {folder}, and pruned {pruned:,}.")
        return {"exported": exported, "pruned": pruned}

    def summarise(self, spark: Any) -> Result:
        from ...spark.statistics import summarise

        hours = summarise(spark, self.options["folder"], self.progress)
        self.say(f"Computed {counted(hours, 'hour')}.")
        newest = list(HourlyStatistic.objects.order_by("-hour", "-queue")[:ROWS_SHOWN])[::-1]
        self._show_hours(newest)
        summary = breakdowns.summary()
        for name, totals in summary.items():
            self._show_totals(HEADINGS[name], totals)
        if uncounted := _keeping_no_successes(newest):
            names = ", ".join(map(repr, uncounted))
            self.say(f"\nQueues that keep no successes, so none is counted (set `keep`): {names}.")
        listed = {name: [each._asdict() for each in totals] for name, totals in summary.items()}
        return {"computed": hours, **listed, "keeps_no_successes": uncounted}

    def _show_hours(self, newest: list[HourlyStatistic]) -> None:
        lines = [["hour (UTC)", "queue", *COUNTS, "late ms p50/95/99", "run ms p50/95/99"]]
        for row in newest:
            hour = clock.EPOCH + clock.to_ms(row.hour) * clock.MILLISECOND
            cells = [f"{hour:%Y-%m-%d %H:%M}", row.queue, *[f"{getattr(row, n):,}" for n in COUNTS]]
            for measure in ("lateness", "runTime"):
                values = [getattr(row, f"{measure}P{percent}") for percent in (50, 95, 99)]
                cells.append("-" if None in values else "/".join(map(str, values)))
            lines.append(cells)
        if newest:
            self.say(table(lines))
        for queue, errors in {row.queue: row.errors for row in newest if row.errors}.items():
            error, count = errors[0]["error"], errors[0]["count"]
            self.say(f"Latest commonest error in {queue!r}: {error!r}, {counted(count, 'time')}.")

    def _show_totals(self, heading: str, totals: list[Total]) -> None:
        lines = [[heading, "queue", *COUNTS, "late ms max"]]
        for name, queue, *figures in totals:
            lines.append([name, queue, *["-" if n is None else f"{n:,}" for n in figures]])
        if totals:
            self.say(f"\n{table(lines)}")


def _keeping_no_successes(statistics: list[HourlyStatistic]) -> list[str]:
    declared = {queue.name for queue in registry.declared.values() if queue.spec.keep_ms == 0}
    return sorted(declared | {row.queue for row in statistics if not row.keepsSuccesses})


class Export(HistoryCommand):
    help = "Copy finished messages to Parquet, then prune those that are past `keep`."

    def handle(self) -> Result:
        return self.export(self.session())


class Stats(HistoryCommand):
    help = "Compute the hourly statistics from Parquet and the archive."

    def handle(self) -> Result:
        return self.summarise(self.session())


class Run(HistoryCommand):
    help = "export, then stats."

    def handle(self) -> Result:
        from ...spark.history import History

        spark = self.session()
        # Before the export fills a folder that was named by mistake.
        History(spark, self.options["folder"]).require_earlier_exports()
        return self.export(spark) | self.summarise(spark)
