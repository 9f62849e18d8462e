"""The subcommands that act on whole queues: `retry` and `prune`."""

from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db.models import Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import GreaterThan

from ...campaigns import publishing
from ...campaigns.memory import Memory
from ...core import validation
from ...db.store import Store
from ...groups.repair import sweep
from ...lifecycle.leftovers import prune_leftovers
from ...lifecycle.prune import (
    clear_expired,
    prune_history,
    prune_older,
)
from ...models import ArchivedMessage
from ...status import inventory
from ...steps.repair import sweep_workflows
from ..base import counted, printable, seconds
from . import Subcommand, require_known


class Retry(Subcommand):
    help = "Offers a queue's dead letters again, due now and with their attempts reset."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("queues", nargs="+", metavar="QUEUE")
        add("--key", dest="keys", action="append", metavar="KEY", help="Only this key. Repeatable.")
        add("--error", metavar="TEXT", help="Only if the error's summary has this text.")
        add("--force", action="store_true", help="Even if the key was offered again since.")
        add("--dry-run", action="store_true", help="Count them, and change nothing.")

    def handle(self, **options: Any) -> None:
        require_known(options["queues"])
        keys = {validation.key(key) for key in options["keys"] or ()}
        letters = ArchivedMessage.objects.failed()
        if keys:
            letters = letters.filter(pKey__in=keys)
        if options["error"] is not None:
            text = validation.text(options["error"], "error text", 1000)
            # `contains` would ignore case on SQLite alone.
            letters = letters.filter(GreaterThan(StrIndex("errorSummary", Value(text)), 0))
        chosen = [
            (name, letters.using(home.using).in_queue(name))
            for name in dict.fromkeys(options["queues"])
            for home in inventory.homes(name)
        ]
        for key in sorted(keys):
            if not any(rows.filter(pKey=key).exists() for _, rows in chosen):
                raise CommandError(f"No dead letter matches the key {key!r}. Nothing was retried.")
        for name, rows in chosen:
            found = rows.count()
            if options["dry_run"]:
                self.stdout.write(f"{printable(name)}: found {counted(found, 'dead letter')}.")
                continue
            retried = rows.requeue(force=options["force"])
            report = f"{printable(name)}: retried {counted(retried, 'dead letter')}."
            if found > retried:
                report += f" Left {found - retried:,} whose key has been offered again since"
                has_lists = Memory.cancel_lists(Store.of(name, using=rows.db))
                report += ", or is on a cancel list." if has_lists else "."
                if stopped := rows.stopping().values("group").distinct().count():
                    report += f" That leaves {counted(stopped, 'group')} stopped."
            self.stdout.write(report)


class Prune(Subcommand):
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
            for rows in [history.in_queue(name) for name in names] or [history]:
                count += sum(prune_older(rows, ages, only_exported=only_exported))
        self.stdout.write(f"Deleted {counted(count, 'finished message')}.")
        if unblocked := sum(sweep(stores)):
            self.stdout.write(f"Unblocked {counted(unblocked, 'message')}.")
        if not names:
            if repaired := sum(sweep_workflows(stores, whole=True)):
                self.stdout.write(f"Repaired {counted(repaired, 'workflow')}.")
            expired = sum(sum(clear_expired(*table)) for table in inventory.tables())
            self.stdout.write(f"Cleared {counted(expired, 'expired message')}.")
            databases = inventory.databases()
            if sum(sum(publishing.finish_stalled(using)) for using in databases):
                self.stdout.write("Went on with the writes whose Spark drivers had stopped.")
            if leftovers := sum(sum(prune_leftovers(using)) for using in databases):
                self.stdout.write(f"Deleted {counted(leftovers, 'old row')} from the other tables.")
