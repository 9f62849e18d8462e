"""The subcommands that read the history: `export`, `stats`, `run` and `forecast`."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from django.core.management import CommandError
from django.utils import timezone

from ...core import clock
from ...models import HourlyStatistic, QueueForecast
from ...models.metrics import Hour
from ...status import breakdowns, forecasts, inventory
from ...status.breakdowns import COUNTS, Total
from ...worker.options import WorkerOptions
from ..base import counted, names, positive_int, printable, seconds, table
from . import Result, Subcommand

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

ROWS_SHOWN = 24
HEADINGS = {
    "campaigns": "campaign",
    "failing_groups": "most failing group",
    "late_groups": "group that ran latest",
    "children": "children of",
}

MOST_HOURS = 7 * 24
MOST_THREADS = 1_000_000


class HistoryCommand(Subcommand):
    """What `export`, `stats` and `run` share."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("folder", metavar="DIR", help="any path that Spark can write")

    def export(self, spark: "SparkSession") -> Result:
        from ...spark.history import export

        folder = self.options["folder"]
        exported, pruned = export(spark, folder, self.progress)
        self.say(f"Exported {counted(exported, 'message')} to {folder}, and pruned {pruned:,}.")
        return {"exported": exported, "pruned": pruned}

    def summarise(self, spark: "SparkSession") -> Result:
        from ...spark.statistics import summarise

        hours = summarise(spark, self.options["folder"], self.progress)
        self.say(f"Computed {counted(hours, 'hour')}.")
        newest = breakdowns.newest_hours(ROWS_SHOWN)
        self._show_hours(newest)
        summary = breakdowns.summary()
        for name, totals in summary.items():
            self._show_totals(HEADINGS[name], totals)
        if uncounted := breakdowns.keeping_no_successes(newest):
            names = ", ".join(map(repr, uncounted))
            self.say(f"\nQueues that keep no successes, so none is counted (set `keep`): {names}.")
        listed = {name: [each._asdict() for each in totals] for name, totals in summary.items()}
        return {"computed": hours, **listed, "keeps_no_successes": uncounted}

    def _show_hours(self, newest: list[HourlyStatistic]) -> None:
        lines = [["hour (UTC)", "queue", *COUNTS, "late ms p50/95/99", "run ms p50/95/99"]]
        for row in newest:
            hour = clock.to_utc(clock.to_ms(row.hour))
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


class Forecast(Subcommand):
    help = "Say how many threads each queue needs in the coming hours, and how late it will run."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("folder", metavar="DIR", nargs="?", help="exported history, to read with the archive")
        add(
            "--threads",
            type=positive_int,
            default=WorkerOptions.threads,
            metavar="N",
            help="how many each queue has, over all workers (default: %(default)s)",
        )
        add(
            "--coroutines",
            type=positive_int,
            default=WorkerOptions.coroutines,
            metavar="N",
            help="the same for a queue with an async handler (default: %(default)s)",
        )
        add(
            "--within",
            type=seconds,
            default=60,
            metavar="SECONDS",
            help="how late a message may start with the threads needed (default: %(default)s)",
        )
        add(
            "--hours",
            type=positive_int,
            default=24,
            metavar="N",
            help="how many to look at, counting the present one (default: %(default)s)",
        )
        add(
            "--queue",
            dest="queues",
            action="append",
            metavar="NAME",
            help="only this queue; repeat it, or separate names with commas",
        )

    def handle(self) -> Result:
        from ...spark.forecast import forecast

        options = self.options
        self._check_sizes()
        queues, spark = self._queues(), self.session()
        question = forecasts.Question(
            now=clock.now_ms(),
            hours=options["hours"],
            threads=options["threads"],
            coroutines=options["coroutines"],
            within=round(options["within"] * 1000),
        )
        are_all = not options["queues"]
        found = forecast(spark, options["folder"], queues, question, self.progress, are_all=are_all)
        self._show(found)
        return {
            "computed_at": clock.to_utc(question.now),
            "until": clock.to_utc(question.end),
            "within_seconds": options["within"],
            "queues": list(map(_as_json, found)),
        }

    def _check_sizes(self) -> None:
        bounds = {"threads": MOST_THREADS, "coroutines": MOST_THREADS, "hours": MOST_HOURS}
        for name, most in (bounds | {"within": MOST_HOURS * 3600}).items():
            if self.options[name] > most:
                raise CommandError(f"--{name} can be at most {most:,}.")

    def _queues(self) -> dict[str, inventory.Whereabouts]:
        known = inventory.find_queues()
        chosen = names(self.options["queues"]) or list(known)
        if unknown := [name for name in chosen if name not in known]:
            raise CommandError(f"No queue named {unknown[0]!r} is declared or has messages.")
        return {name: known[name] for name in chosen}

    def _show(self, found: list[QueueForecast]) -> None:
        busy = [forecast for forecast in found if forecast.figures]
        for forecast in busy:
            unit = "coroutine" if forecast.isAsync else "thread"
            heading = [
                f"hour ({timezone.get_current_timezone_name()})",
                "falling due",
                f"{unit}s needed",
                f"lateness with {forecast.threads:,}",
            ]
            self.say(printable(forecast.queue))
            self.say(table([heading, *map(_cells, forecast.hours)], right=(1, 2, 3)))
            self.say("\n".join(forecasts.remarks(forecast)) + "\n\n")
        if busy:
            within = self.options["within"]
            self.say(f"With the threads needed, a message starts within {within:g} s of its time.")
        if len(busy) < len(found) or not found:
            where = f" in {counted(len(found) - len(busy), 'other queue')}" if busy else ""
            self.say(f"Nothing falls due{where} in {counted(self.options['hours'], 'hour')}.")


def _cells(hour: Hour) -> list[str]:
    cells = [f"{timezone.localtime(clock.to_utc(hour.start)):%Y-%m-%d %H:%M}", f"{hour.due:,}"]
    if hour.lateness is None:
        return [*cells, "unknown", "unknown"]
    minutes, rest = divmod(round(hour.lateness / 1000), 60)
    needs = f"{hour.needs:,}{' (at its limit)' if hour.is_limited else ''}"
    return [*cells, needs, f"{minutes // 60}:{minutes % 60:02}:{rest:02}"]


def _as_json(forecast: QueueForecast) -> Result:
    return {
        "queue": forecast.queue,
        "threads": forecast.threads,
        "async": forecast.isAsync,
        "paused": forecast.isPaused,
        "backlog": forecast.backlog,
        "source": forecast.source,
        "run_seconds": _seconds(forecast.runTime),
        "attempts": forecast.attempts,
        "hours": [
            {
                "start": clock.to_utc(hour.start),
                "due": hour.due,
                "threads_needed": hour.needs,
                "lateness_seconds": _seconds(hour.lateness),
                "limited": hour.is_limited,
            }
            for hour in forecast.hours
        ],
    }


def _seconds(ms: float | None) -> float | None:
    return None if ms is None else ms / 1000
