"""`manage.py delayqueue_pipeline`, whose subcommands are in `management.pipeline`."""

import json
from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.core.serializers.json import DjangoJSONEncoder

from ...core import registry
from ...db.store import Store
from ...exceptions import DelayQueueError
from ..base import require_migrated
from ..pipeline import Subcommand, history, importing

SUBCOMMANDS: dict[str, type[Subcommand]] = {
    "import": importing.Import,
    "cancel": importing.Cancel,
    "export": history.Export,
    "stats": history.Stats,
    "run": history.Run,
    "forecast": history.Forecast,
}


class Command(BaseCommand):
    help = "Import files into a queue, export history to Parquet, and compute statistics, on Spark."

    def add_arguments(self, parser: ArgumentParser) -> None:
        choices = parser.add_subparsers(dest="step", required=True)
        for name, kind in SUBCOMMANDS.items():
            own = choices.add_parser(name, help=kind.help, description=kind.help)
            kind.add_arguments(own)
            own.add_argument("--json", action="store_true", help="print the result as JSON")
            cluster = own.add_mutually_exclusive_group()
            cluster.add_argument("--master", metavar="URL", help="default: local[*]")
            cluster.add_argument("--remote", metavar="URL", help="a Spark Connect server")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            from ...spark.sessions import plain_errors

            queues = [*registry.kinds.values(), options.get("queue") or "default"]
            require_migrated(map(Store.of, queues))
            with plain_errors():
                result = SUBCOMMANDS[options["step"]](self, options).handle()
        except DelayQueueError as error:
            raise CommandError(str(error)) from error
        if options["json"]:
            self.stdout.write(json.dumps(result, cls=DjangoJSONEncoder))
