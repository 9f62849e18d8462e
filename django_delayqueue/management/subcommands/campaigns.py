"""The subcommands `campaign` and `cancelled`."""

import difflib
import json
from argparse import ArgumentParser
from itertools import chain
from typing import Any

from django.core.management import CommandError
from django.db.models import Model

from ...campaigns import status
from ...campaigns.memory import Memory
from ...campaigns.status import STATES, Campaign
from ...core import registry, validation
from ...db.store import Store
from ...models import MessageQuerySet
from ..base import counted, printable, table
from . import Subcommand, require_known

DONE = {"hold": "held", "unhold": "unheld", "cancel": "cancelled"}


class Campaigns(Subcommand):
    help = "Counts the messages of each campaign, or holds, unholds, cancels or forgets one."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("name", nargs="?", metavar="NAME", help="By default, all are listed.")
        add(
            "action",
            nargs="?",
            choices=[*DONE, "forget"],
            help="`forget` lets its keys be sent again. The others leave running messages alone.",
        )
        add("--json", action="store_true", help="Write JSON, not text.")

    def handle(self, **options: Any) -> None:
        if options["name"] is None:
            self._list(status.find(), options["json"])
        elif options["action"] is None:
            self._show(_named(options["name"]), options["json"])
        elif options["action"] == "forget":
            self._forget(_named(options["name"]), options["json"])
        else:
            self._act(_named(options["name"]), options["action"], options["json"])

    def _list(self, found: list[Campaign], as_json: bool) -> None:
        if as_json:
            self.stdout.write(json.dumps({"campaigns": list(map(_as_json, found))}, indent=2))
        elif found:
            rows = [[each.name, *_numbers(each), ", ".join(sorted(each.queues))] for each in found]
            heading = ["campaign", *STATES, "queues"]
            self.stdout.write(table([heading, *rows], right=range(1, len(heading) - 1)))
        else:
            self.stdout.write("No message has a campaign.")

    def _show(self, campaign: Campaign, as_json: bool) -> None:
        remembered = sum(memory.rows.count() for memory in status.memories(campaign.name))
        if as_json:
            self.stdout.write(json.dumps(_as_json(campaign) | {"remembered": remembered}, indent=2))
            return
        size = counted(campaign.total(*STATES), "message")
        queues = ", ".join(map(printable, sorted(campaign.queues)))
        self.stdout.write(f"{printable(campaign.name)}: {size} in {queues}.")
        self.stdout.write(table(list(zip(STATES, _numbers(campaign), strict=True)), right=[1]))
        self.stdout.write(f"It remembers {counted(remembered, 'key')}.")

    def _forget(self, campaign: Campaign, as_json: bool) -> None:
        count = sum(memory.forget() for memory in status.memories(campaign.name))
        outcome = {"name": campaign.name, "action": "forget", "changed": count}
        report = f"{printable(campaign.name)}: forgot {counted(count, 'key')}."
        self.stdout.write(json.dumps(outcome, indent=2) if as_json else report)

    def _act(self, campaign: Campaign, action: str, as_json: bool) -> None:
        tables = [
            MessageQuerySet[Model](model, using=using).in_campaign(campaign.name)
            for model, using in status.live_locations()
        ]
        changed = sum(getattr(rows, action)() for rows in tables)
        # Counted afterwards. One that has finished by now needs no second try.
        running = 0 if action == "unhold" else sum(rows.running().count() for rows in tables)
        if as_json:
            outcome = {"name": campaign.name, "action": action, "changed": changed}
            self.stdout.write(json.dumps(outcome | {"running": running}, indent=2))
            return
        report = f"{printable(campaign.name)}: {DONE[action]} {counted(changed, 'message')}."
        if running:
            report += f" Left {counted(running, 'running message')}, which may yet be retried."
        self.stdout.write(report)


class Cancelled(Subcommand):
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
                owner = f"the campaign {campaign!r}" if campaign else repr(name)
                raise CommandError(f"No cancel list of {owner} has {key!r}, so none was allowed.")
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


def _named(name: str) -> Campaign:
    if found := status.find(campaign=validation.campaign(name)):
        return found[0]
    close = difflib.get_close_matches(name, [each.name for each in status.find()], n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "`delayqueue campaign` lists them all."
    raise CommandError(f"No message, live or finished, has the campaign {name!r}. {hint}")


def _numbers(campaign: Campaign) -> list[str]:
    return [f"{campaign.total(state):,}" for state in STATES]


def _as_json(campaign: Campaign) -> dict[str, object]:
    counts = {state: campaign.total(state) for state in STATES}
    return {"name": campaign.name, "queues": sorted(campaign.queues), **counts}
