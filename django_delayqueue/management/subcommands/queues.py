"""The subcommands that act on whole queues: `retry` and `prune`."""

from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from ...campaigns.memory import Memory
from ...core import validation
from ...db.store import Store
from ...lifecycle.requeue import dead_letters
from ...lifecycle.tidying import tidy_queues, tidy_tables
from ...models import ArchivedMessage
from ...status import inventory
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
        letters = dead_letters(keys, options["error"])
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
        ages = {
            outcome: validation.duration_ms(age, f"--{outcome}-older-than")
            for outcome in ArchivedMessage.Outcome.values
            if (age := options[f"{outcome}_older_than"]) is not None
        }
        # A queue that is gone from the code may have nothing left but its history.
        require_known([name for name in names if not inventory.has_history(name)])
        queues = tidy_queues(names, ages, only_exported=options["only_exported"])
        self.stdout.write(f"Deleted {counted(queues.pruned, 'finished message')}.")
        if queues.unblocked:
            self.stdout.write(f"Unblocked {counted(queues.unblocked, 'message')}.")
        if names:
            return
        tables = tidy_tables()
        if tables.repaired_workflows:
            self.stdout.write(f"Repaired {counted(tables.repaired_workflows, 'workflow')}.")
        self.stdout.write(f"Cleared {counted(tables.expired, 'expired message')}.")
        if tables.published:
            self.stdout.write("Went on with the writes whose Spark drivers had stopped.")
        if tables.leftovers:
            old = counted(tables.leftovers, "old row")
            self.stdout.write(f"Deleted {old} from the other tables.")
