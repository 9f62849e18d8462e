from argparse import ArgumentParser
from typing import Any

from ...operations import pausing
from ...status import Overview, inventory
from . import Subcommand, printable, require_known


class Command(Subcommand):
    help = "Lets consumers claim from paused queues again."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="+", metavar="QUEUE")

    def handle(self, **options: Any) -> None:
        require_known(options["queues"], Overview().names)
        for name in dict.fromkeys(options["queues"]):
            for store in inventory.homes(name):
                pausing.set_paused(store, False)
            self.stdout.write(f"Resumed {printable(name)}.")
