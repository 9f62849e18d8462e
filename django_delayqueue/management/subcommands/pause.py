from argparse import ArgumentParser
from typing import Any

from ...lifecycle.limits import set_paused
from ...status import inventory
from ..base import printable
from . import Subcommand, require_known


class Command(Subcommand):
    help = "Stops every consumer from claiming. Offers go on, and running messages finish."
    paused, done = True, "Paused"

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="+", metavar="QUEUE")

    def handle(self, **options: Any) -> None:
        require_known(options["queues"])
        for name in dict.fromkeys(options["queues"]):
            for store in inventory.homes(name):
                set_paused(store, self.paused)
            self.stdout.write(f"{self.done} {printable(name)}.")
