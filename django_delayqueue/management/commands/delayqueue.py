"""`manage.py delayqueue`, which hands over to one of its subcommands."""

from argparse import SUPPRESS
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import Error

from ...exceptions import DelayQueueError
from ..subcommands import (
    Subcommand,
    campaigns,
    control,
    encryption,
    monitoring,
    queues,
    require_tables,
    schedules,
)

SUBCOMMANDS: dict[str, type[Subcommand]] = {
    "campaign": campaigns.Campaigns,
    "cancelled": campaigns.Cancelled,
    "encrypt": encryption.Encrypt,
    "health": monitoring.Health,
    "limits": control.SetLimits,
    "pause": control.Pause,
    "prune": queues.Prune,
    "resume": control.Resume,
    "retry": queues.Retry,
    "schedules": schedules.Schedules,
    "status": monitoring.Status,
}


class Command(BaseCommand):
    help = "Shows how the queues are doing, and acts on them."
    # A probe runs it every few seconds, and an operator needs it most when something else is wrong.
    requires_system_checks = ()

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        # Django's own options, such as --settings, must be accepted after the subcommand too.
        common = BaseCommand().create_parser(
            prog_name, subcommand, add_help=False, argument_default=SUPPRESS
        )
        for action in common._actions:
            action.default = action.help = SUPPRESS
        choices = parser.add_subparsers(dest="subcommand", required=True)
        for name, kind in SUBCOMMANDS.items():
            kind.add_arguments(
                choices.add_parser(name, help=kind.help, description=kind.help, parents=[common])
            )
        return parser

    def handle(self, *args: Any, subcommand: str, **options: Any) -> None:
        try:
            SUBCOMMANDS[subcommand](self).handle(**options)
        except DelayQueueError as error:
            raise CommandError(error) from error
        except Error as error:
            require_tables()
            raise CommandError(f"The database failed: {error}") from error
