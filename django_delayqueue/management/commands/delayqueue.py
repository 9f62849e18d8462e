import pkgutil
from argparse import SUPPRESS
from importlib import import_module
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import Error

from ...exceptions import DelayQueueError
from .. import subcommands


class Command(BaseCommand):
    help = "Shows how the queues are doing, and acts on them."
    # A probe runs it every few seconds, and an operator needs it most when something else is wrong.
    requires_system_checks = ()

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> Any:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        # Django's own options, such as --settings, must be accepted after the subcommand too.
        common = BaseCommand().create_parser(
            prog_name, subcommand, add_help=False, argument_default=SUPPRESS
        )
        for action in common._actions:
            action.default = action.help = SUPPRESS
        choices = parser.add_subparsers(dest="subcommand", required=True)
        for name, kind in _discover().items():
            kind.add_arguments(
                choices.add_parser(name, help=kind.help, description=kind.help, parents=[common])
            )
        return parser

    def handle(self, *args: Any, subcommand: str, **options: Any) -> None:
        try:
            _discover()[subcommand](self).handle(**options)
        except DelayQueueError as error:
            raise CommandError(error) from error
        except Error as error:
            subcommands.require_tables()
            raise CommandError(f"The database failed: {error}") from error


def _discover() -> dict[str, type[subcommands.Subcommand]]:
    names = [module.name for module in pkgutil.iter_modules(subcommands.__path__)]
    return {name: import_module(f"{subcommands.__name__}.{name}").Command for name in names}
