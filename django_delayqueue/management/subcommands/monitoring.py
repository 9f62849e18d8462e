"""The subcommands `status` and `health`."""

import json
from argparse import ArgumentParser
from datetime import timedelta
from typing import Any

from django.core.management import CommandError

from ...status import health, inventory, trends
from ...status.counting import STATES, Count
from ...status.overview import Overview, QueueStatus
from ...status.startable import count_startable
from ..base import counted, positive_int, printable, seconds, table
from . import Subcommand, require_known

RATES = ("in/min", "out/min", "failures/min")


class Status(Subcommand):
    help = "Counts each queue's messages and workers, and shows how fast messages come and go."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="*", metavar="QUEUE", help="By default, all.")
        parser.add_argument("--json", action="store_true", help="Write JSON, not a table.")
        parser.add_argument(
            "--cap",
            type=positive_int,
            metavar="N",
            help="Stop counting at about N, which is quick however large the tables are.",
        )

    def handle(self, **options: Any) -> None:
        overview = Overview()
        require_known(options["queues"], overview.names)
        names = dict.fromkeys(options["queues"] or overview.names)
        queues = [overview.of(name, cap=options["cap"]) for name in names]
        rates = trends.rates(names)
        if options["json"]:
            listed = [
                _as_json(
                    queue, rates[queue.name], count_startable(overview.whereabouts(queue.name))
                )
                for queue in queues
            ]
            self.stdout.write(json.dumps({"queues": listed}, indent=2))
        elif queues:
            heading = ["queue", *STATES, "oldest due", "workers", *RATES, "notes"]
            rows = [_as_row(queue, rates[queue.name]) for queue in queues]
            self.stdout.write(table([heading, *rows], right=range(1, len(heading) - 1)))
        else:
            self.stdout.write("No queue is declared, and there are no messages.")


class Health(Subcommand):
    help = "Fails if a queue lacks a working worker, or has an overdue message or a stopped group."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "queues",
            nargs="*",
            metavar="QUEUE",
            help="By default, all that have a handler, and any whose messages were left behind.",
        )
        add(
            "--max-age",
            type=seconds,
            default=300,
            metavar="SECONDS",
            help="How long a message may wait or a group stopped, or 0 for any time "
            "(default: %(default)s).",
        )
        add("--local", action="store_true", help="Count only the workers on this host.")

    def handle(self, **options: Any) -> None:
        names = dict.fromkeys(options["queues"] or health.handled_queues(local=options["local"]))
        if not names:
            raise CommandError("No queue has a handler, so name the queues to check.")
        # Only if need be, since it reads the messages' table, which a lock may hold.
        if set(options["queues"]) - {store.queue.name for store in inventory.declared_stores()}:
            require_known(names)
        found = health.problems(
            options["queues"], max_age=options["max_age"], local=options["local"]
        )
        if lines := [printable(f"{name}: {text}") for name in found for text in found[name]]:
            raise CommandError("\n".join(["Not healthy.", *lines]))
        self.stdout.write(f"Healthy: {counted(len(names), 'queue')}.")


def _as_json(queue: QueueStatus, rates: trends.Point, startable: Count) -> dict[str, object]:
    age, drain = queue.oldest_due_age, rates.time_to_drain
    return {
        "name": queue.name,
        "declared": queue.declared,
        **{state: count.value for state, count in queue.counts.items()},
        "stopped_groups": queue.stopped_groups.value,
        "startable": startable.value,
        "capped": queue.capped + ["startable"] * startable.capped,
        "oldest_due_seconds": None if age is None else age.total_seconds(),
        "paused": queue.paused,
        "workers": queue.workers,
        "unserved_kinds": queue.unserved_kinds,
        "polled": queue.polled,
        "in_per_minute": round(rates.in_per_minute, 2),
        "out_per_minute": round(rates.out_per_minute, 2),
        "failures_per_minute": round(rates.failures_per_minute, 2),
        "rates_measured": rates.is_watched,
        "seconds_to_drain": None if drain is None else round(drain.total_seconds()),
    }


def _as_row(queue: QueueStatus, rates: trends.Point) -> list[object]:
    notes = ["paused"] if queue.paused else []
    notes += [] if queue.declared else ["not declared"]
    notes += ["polled"] if queue.polled else []
    notes += [f"no worker for {', '.join(queue.unserved_kinds)}"] if queue.unserved_kinds else []
    if stopped := queue.stopped_groups:
        notes.append(f"{stopped} stopped group{'' if stopped == Count(1) else 's'}")
    if rates.time_to_drain:
        notes.append(f"caught up in about {_whole_seconds(rates.time_to_drain)}")
    age = "-" if queue.oldest_due_age is None else _whole_seconds(queue.oldest_due_age)
    flow = map(_rate, rates.measured_rates)
    return [queue.name, *queue.counts.values(), age, queue.workers, *flow, "; ".join(notes)]


def _whole_seconds(duration: timedelta) -> timedelta:
    return timedelta(seconds=int(duration.total_seconds()))


def _rate(per_minute: float | None) -> str:
    if per_minute is None:
        return "-"
    return f"{per_minute:.1f}" if 0 < per_minute < 10 else f"{per_minute:,.0f}"
