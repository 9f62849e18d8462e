import json
from argparse import ArgumentParser
from itertools import chain
from typing import Any

from django.core.management import CommandError

from ...campaigns.memory import Memory
from ...core import registry, validation
from ...db.store import Store
from ..base import counted, printable
from . import Subcommand, require_known


class Command(Subcommand):
    help = "Lists the keys that cancel lists keep out of a queue's imports, or allows them again."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("queue", metavar="QUEUE")
        add("--campaign", metavar="NAME", help="Only this campaign's list. By default, all lists.")
        add("--json", action="store_true", help="Write JSON, with one line for each listed key.")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--allow", nargs="+", metavar="KEY", help="Take these keys off the lists.")
        add("--allow-all", action="store_true", help="Empty the lists.")

    def handle(self, **options: Any) -> None:
        name, campaign = validation.name(options["queue"]), options["campaign"]
        all_lists = Memory.cancel_lists(Store.of(name))
        if not all_lists and name not in registry.declared:
            require_known([name])
        lists = [each for each in all_lists if campaign in (None, each.campaign)]
        if options["allow_all"]:
            self._report(sum(each.forget() for each in lists), options["json"])
        elif options["allow"]:
            keys = [validation.key(key) for key in options["allow"]]
            listed = {key for each in lists for key in each.find(keys)}
            for key in [key for key in keys if key not in listed]:
                place = f"the campaign {campaign!r}" if campaign else repr(name)
                raise CommandError(f"No cancel list of {place} has {key!r}, so none was allowed.")
            for each in lists:
                each.remove(keys)
            self._report(len(listed), options["json"])
        else:
            self._list(lists, options["json"])

    def _list(self, lists: list[Memory], as_json: bool) -> None:
        for each in lists:
            for key in chain.from_iterable(each.walk()):
                if as_json:
                    self.stdout.write(json.dumps({"key": key, "campaign": each.campaign}))
                else:
                    self.stdout.write("\t".join(map(printable, filter(None, [key, each.campaign]))))

    def _report(self, count: int, as_json: bool) -> None:
        text = f"Allowed {counted(count, 'key')} again."
        self.stdout.write(json.dumps({"allowed": count}) if as_json else text)
