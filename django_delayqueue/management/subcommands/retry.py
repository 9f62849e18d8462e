from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db.models import Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import GreaterThan

from ...campaigns.memory import Memory
from ...core import validation
from ...db.store import Store
from ...models import ArchivedMessage
from ...status import inventory
from ..base import counted, printable
from . import Subcommand, require_known


class Command(Subcommand):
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
