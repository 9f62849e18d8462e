"""The subcommand `schedules`."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.management import CommandError
from django.utils import timezone

from ... import cron
from ..base import counted, table
from . import Subcommand, require_known

ACTIONS = ("pause", "resume", "run_now", "remove")
NEXT_SHOWN = 3


class Schedules(Subcommand):
    help = "Lists each schedule with its next runs, or pauses, resumes, runs or removes one."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("queue", nargs="?", metavar="QUEUE", help="By default, all.")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--json", action="store_true", help="Write JSON, not a table.")
        add("--pause", metavar="NAME", help="Stop this schedule of the queue.")
        add("--resume", metavar="NAME", help="Go on with its next tick.")
        add("--run-now", metavar="NAME", help="Offer one extra message.")
        add("--remove", metavar="NAME", help="Delete one that is not declared, with its ticks.")

    def handle(self, **options: Any) -> None:
        queue = options["queue"]
        action = next((each for each in ACTIONS if options[each] is not None), None)
        if action is None:
            self._list(queue, options["json"])
        elif queue is None:
            raise CommandError(f"Name the schedule's queue too, ahead of {options[action]!r}.")
        else:
            self.stdout.write(_act(action, queue, options[action]))

    def _list(self, queue: str | None, as_json: bool) -> None:
        found = cron.schedules(queue)
        if queue is not None and not found:
            require_known([queue])
        if as_json:
            listed = {"schedules": [asdict(each) for each in found]}
            self.stdout.write(json.dumps(listed, indent=2, default=datetime.isoformat))
        elif found:
            runs = f"next runs ({timezone.get_current_timezone_name()})"
            heading = ["queue", "name", "when", "status", "last run", "skipped", runs]
            self.stdout.write(table([heading, *map(_as_row, found)]))
            for name in sorted({each.queue for each in found if each.lacks_worker}):
                self.stderr.write(f"No worker is running the schedules of {name!r}.")
        else:
            self.stdout.write("There are no schedules.")


def _act(action: str, queue: str, name: str) -> str:
    outcome = getattr(cron, action)(queue, name)
    if action == "run_now":
        return f"Offered {outcome.key!r} to {queue!r}."
    if action == "remove":
        return f"Removed {name!r} of {queue!r}, with {counted(outcome, 'tick')}."
    return f"{action.capitalize()}d {name!r} of {queue!r}."


def _as_row(info: cron.ScheduleInfo) -> list[object]:
    coming = ", ".join(map(_shown, info.next_runs[:NEXT_SHOWN])) or "-"
    last = f"{_shown(info.last_run)} {info.last_outcome}" if info.last_run else "-"
    return [info.queue, info.name, info.description or "-", info.status, last, info.skipped, coming]


def _shown(moment: datetime) -> str:
    local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
    return f"{local:%Y-%m-%d %H:%M:%S}"
