import json
from argparse import ArgumentParser
from datetime import timedelta
from typing import Any

from ...status import STATES, Count, Overview, QueueStatus
from ..arguments import positive_int
from ..output import table
from . import Subcommand, require_known


class Command(Subcommand):
    help = "Counts each queue's messages and workers."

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
        if options["json"]:
            self.stdout.write(json.dumps({"queues": [_as_json(q) for q in queues]}, indent=2))
        elif queues:
            heading = ["queue", *STATES, "oldest due", "workers", "notes"]
            self.stdout.write(
                table([heading, *map(_as_row, queues)], right=range(1, len(heading) - 1))
            )
        else:
            self.stdout.write("No queue is declared, and there are no messages.")


def _as_json(queue: QueueStatus) -> dict[str, Any]:
    age = queue.oldest_due_age
    return {
        "name": queue.name,
        "declared": queue.declared,
        **{state: count.value for state, count in queue.counts.items()},
        "stopped_groups": queue.stopped_groups.value,
        "capped": queue.capped,
        "oldest_due_seconds": None if age is None else age.total_seconds(),
        "paused": queue.paused,
        "workers": queue.workers,
        "unserved_kinds": queue.unserved_kinds,
    }


def _as_row(queue: QueueStatus) -> list[object]:
    notes = ["paused"] if queue.paused else []
    notes += [] if queue.declared else ["not declared"]
    notes += [f"no worker for {', '.join(queue.unserved_kinds)}"] if queue.unserved_kinds else []
    if stopped := queue.stopped_groups:
        notes.append(f"{stopped} stopped group{'' if stopped == Count(1) else 's'}")
    age = queue.oldest_due_age
    shown = "-" if age is None else timedelta(seconds=int(age.total_seconds()))
    return [queue.name, *queue.counts.values(), shown, queue.workers, "; ".join(notes)]
