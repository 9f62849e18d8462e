from argparse import ArgumentParser
from typing import Any

from ...campaigns import publishing
from ...core import validation
from ...groups.repair import sweep
from ...lifecycle.leftovers import prune_leftovers
from ...lifecycle.prune import Retention, clear_expired, delete_in_chunks, prune_history
from ...models import ArchivedMessage
from ...status import inventory
from ...steps.repair import sweep_workflows
from ..base import counted, seconds
from . import Subcommand, require_known


class Command(Subcommand):
    help = "Deletes history that is past its queue's `keep`, as a running worker does."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("queues", nargs="*", metavar="QUEUE", help="By default, all.")
        for outcome in ArchivedMessage.Outcome.values:
            add(
                f"--{outcome}-older-than",
                type=seconds,
                metavar="SECONDS",
                help=f"Also delete the {outcome} messages that finished so long ago.",
            )
        add("--only-exported", action="store_true", help="Spare what has not been exported.")

    def handle(self, **options: Any) -> None:
        names = options["queues"]
        only_exported = options["only_exported"]
        ages = {
            outcome: validation.duration_ms(age, f"--{outcome}-older-than")
            for outcome in ArchivedMessage.Outcome.values
            if (age := options[f"{outcome}_older_than"]) is not None
        }
        histories = [ArchivedMessage.objects.using(using) for using in inventory.databases()]
        # A queue that is gone from the code may have nothing left but its history.
        forgotten = [name for name in names if any(h.in_queue(name).exists() for h in histories)]
        require_known(names, [*inventory.find_queues(), *forgotten])
        stores = [s for s in inventory.declared_stores() if not names or s.queue.name in names]
        count = sum(prune_history(stores, only_exported=only_exported))
        for history in histories:
            retention = Retention(history.db, only_exported=only_exported)
            for rows in [history.in_queue(name) for name in names] or [history]:
                for outcome, age in ages.items():
                    old = rows.filter(retention.older_than(age), outcome=outcome)
                    count += sum(delete_in_chunks(old))
        self.stdout.write(f"Deleted {counted(count, 'finished message')}.")
        if unblocked := sum(sweep(stores)):
            self.stdout.write(f"Unblocked {counted(unblocked, 'message')}.")
        if not names:
            if repaired := sum(sweep_workflows(stores, whole=True)):
                self.stdout.write(f"Repaired {counted(repaired, 'workflow')}.")
            expired = sum(sum(clear_expired(*place)) for place in inventory.tables())
            self.stdout.write(f"Cleared {counted(expired, 'expired message')}.")
            databases = inventory.databases()
            if sum(sum(publishing.finish_stalled(using)) for using in databases):
                self.stdout.write("Went on with the writes whose Spark drivers had stopped.")
            if leftovers := sum(sum(prune_leftovers(using)) for using in databases):
                self.stdout.write(f"Deleted {counted(leftovers, 'old row')} from the other tables.")
