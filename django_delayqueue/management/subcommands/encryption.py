"""The subcommand `encrypt`."""

from typing import Any

from django.core.management import CommandError

from ...lifecycle import rotation
from ...lifecycle.encrypting import REWRITTEN, UNREADABLE
from ...status import inventory
from ..base import counted
from . import Subcommand


class Encrypt(Subcommand):
    help = "Encrypts with the first key all that encrypted queues store in clear or under another."

    def handle(self, **options: Any) -> None:
        counts, is_done = rotation.encrypt_all(inventory.tables())
        self.stdout.write(f"Encrypted {counted(counts[REWRITTEN], 'row')} with the first key.")
        if counts[UNREADABLE]:
            raise CommandError(
                f"Left {counted(counts[UNREADABLE], 'row')} that no key opens. "
                "Put the old secret back, and run this again."
            )
        if not is_done:
            raise CommandError(
                "Some process is still storing rows in clear or under an old key. Give every "
                "process the same keys and declarations, and run this again."
            )
        self.stdout.write("The database needs no other key now. Exports still need theirs.")
