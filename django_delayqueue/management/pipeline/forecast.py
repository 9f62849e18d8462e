"""`forecast`."""

from argparse import ArgumentParser
from datetime import datetime
from typing import Any

from django.core.management import CommandError
from django.utils import timezone

from ...core import clock
from ...core.lateness import Hour
from ...models import QueueForecast
from ...status import forecasts, inventory
from ...worker.options import WorkerOptions
from ..base import counted, names, positive_int, printable, seconds, table
from . import Result, Subcommand

MOST_HOURS = 7 * 24
MOST_THREADS = 1_000_000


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
        found = forecast(spark, options["folder"], queues, question, self.progress)
        forecasts.store(found, are_all=not options["queues"])
        self._show(found)
        return {
            "computed_at": _utc(question.now),
            "until": _utc(question.end),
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
    cells = [f"{timezone.localtime(_utc(hour.start)):%Y-%m-%d %H:%M}", f"{hour.due:,}"]
    if hour.lateness is None:
        return [*cells, "unknown", "unknown"]
    minutes, rest = divmod(round(hour.lateness / 1000), 60)
    needs = f"{hour.needs:,}{' (at its limit)' if hour.is_limited else ''}"
    return [*cells, needs, f"{minutes // 60}:{minutes % 60:02}:{rest:02}"]


def _as_json(forecast: QueueForecast) -> dict[str, Any]:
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
                "start": _utc(hour.start),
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


def _utc(ms: int) -> datetime:
    """With its zone, whatever USE_TZ says."""
    return clock.EPOCH + ms * clock.MILLISECOND
