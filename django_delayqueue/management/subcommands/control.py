"""The subcommands that steer a queue or one of its groups: `pause`, `resume` and `limits`."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from ...control import overrides, pauses
from ...core import clock
from ...offers import Limits
from ...status import inventory
from ..base import positive_int, printable, seconds
from . import Subcommand, require_known

DECLARED = "declared"


class Pause(Subcommand):
    help = "Stops every consumer from claiming. Offers go on, and running messages finish."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        Resume.add_arguments(parser)
        add = parser.add_mutually_exclusive_group().add_argument
        add("--for", dest="duration", type=_duration, metavar="TIME", help='Such as 90 or "2h".')
        add("--until", type=_moment, metavar="TIME", help="Such as 2031-03-01T09:00.")

    def handle(self, **options: Any) -> None:
        group = options["group"]
        require_known(options["queues"])
        for name in dict.fromkeys(options["queues"]):
            for store in inventory.homes(name):
                pauses.pause(store, group, options["duration"], options["until"])
            subject, ends = _subject(name, group), pauses.paused_until(store, group)
            if ends is None:
                self.stdout.write(f"That time has passed, so {subject} is not paused.")
            elif ends == pauses.FOR_GOOD:
                self.stdout.write(f"Paused {subject}.")
            else:
                local = clock.to_utc(ends).astimezone(timezone.get_current_timezone())
                self.stdout.write(f"Paused {subject} until {local:%Y-%m-%d %H:%M:%S %Z}.")


class Resume(Subcommand):
    help = "Lets consumers claim from paused queues or groups again."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="+", metavar="QUEUE")
        parser.add_argument("--group", help="Only this group.")

    def handle(self, **options: Any) -> None:
        group = options["group"]
        require_known(options["queues"])
        for name in dict.fromkeys(options["queues"]):
            for store in inventory.homes(name):
                pauses.resume(store, group)
            self.stdout.write(f"Resumed {_subject(name, group)}.")


class SetLimits(Subcommand):
    help = "Shows the limits of a queue or one of its groups, or overrides them."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add, restores = parser.add_argument, f'"{DECLARED}" removes the override.'
        add("queue", metavar="QUEUE")
        add("--group", help="Those of this group.")
        add("--concurrency", type=_concurrency, default=SUPPRESS, metavar="N", help=restores)
        add("--rate", type=_rate, default=SUPPRESS, help=f"Such as 100/m. {restores}")

    def handle(self, **options: Any) -> None:
        queue, group = options["queue"], options["group"]
        require_known([queue])
        stores = inventory.homes(queue)
        if changes := {name: options[name] for name in Limits._fields if name in options}:
            for store in stores:
                overrides.set_limits(store, group, changes)
        both = overrides.declared(stores[0], group), overrides.overridden(stores[0], group)
        self.stdout.write(f"The limits of {_subject(queue, group)}:")
        for name, declared, override in zip(Limits._fields, *both, strict=True):
            note = f" (declared: {declared or 'none'})" if override else ""
            self.stdout.write(f"  {name}: {override or declared or 'none'}{note}")


def _subject(queue: str, group: str | None) -> str:
    return printable(queue if group is None else f"the group {group} of {queue}")


def _concurrency(text: str) -> int | None:
    return None if text == DECLARED else positive_int(text)


def _rate(text: str) -> str | None:
    return None if text == DECLARED else text


def _duration(text: str) -> float:
    found = clock.seconds_in(text)
    return seconds(text) if found is None else found


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a time like 2031-03-01T09:00, not {text!r}") from None
    return timezone.make_aware(moment) if settings.USE_TZ and timezone.is_naive(moment) else moment
