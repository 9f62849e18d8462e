"""The subcommands of `manage.py delayqueue`, which lists them, and what they share."""

import difflib
from argparse import ArgumentParser
from collections.abc import Collection, Iterable
from typing import Any

from django.core.management import BaseCommand, CommandError

from ...db.store import Store
from ...status import inventory
from ..base import require_migrated


class Subcommand:
    """Parses its arguments and prints, as a management command does."""

    help = ""

    def __init__(self, command: BaseCommand) -> None:
        self.stdout, self.stderr = command.stdout, command.stderr

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        pass

    def handle(self, **options: Any) -> None:
        raise NotImplementedError


def require_known(asked: Iterable[str], known: Collection[str] | None = None) -> None:
    """Refuse a name that no queue has, and suggest a close one."""
    known = inventory.find_queues() if known is None else known
    for name in asked:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "`delayqueue status` lists them all."
            raise CommandError(f"No queue named {name!r} is declared or has messages. {hint}")


def require_tables() -> None:
    """Explain a database error, if its cause is a missing migration or an unreachable server."""
    require_migrated(Store.of_kind("", model, using) for model, using in inventory.tables())
