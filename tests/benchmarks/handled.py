"""What every contender's handler does: append the message's number and the time to a file."""

import os
import time
from functools import cache
from pathlib import Path

FILE = "handled.txt"  # In the project's folder, where all its processes run.
LINE = b"%9d %17.6f\n"
WIDTH = len(LINE % (0, 0))


@cache
def _descriptor():
    return os.open(FILE, os.O_WRONLY | os.O_APPEND)


def note(number):
    os.write(_descriptor(), LINE % (number, time.time()))


def spin(loops):
    """Compute in Python, for the scenarios whose handlers have work to do."""
    for number in range(loops):
        number * number


class Handled:
    def __init__(self, folder="."):
        self.path = Path(folder, FILE)

    def __len__(self):
        return self.path.stat().st_size // WIDTH

    def clear(self):
        self.path.write_bytes(b"")

    def times(self, count):
        """When each of the messages 0 to `count` - 1 was handled. Each must be there once."""
        times = [None] * count
        with self.path.open("rb") as lines:
            for number, at in map(bytes.split, lines):
                times[int(number)] = float(at)
        if None in times or len(self) != count:
            raise AssertionError(
                f"{count} messages led to {len(self)} runs, and {times.count(None)} never ran."
            )
        return times

    def times_so_far(self):
        """When each message was handled, in a drain that was cut short. None may be there twice."""
        with self.path.open("rb") as lines:
            times = {number: float(at) for number, at in map(bytes.split, lines)}
        if len(times) != len(self):
            raise AssertionError(f"{len(times)} messages led to {len(self)} runs.")
        return list(times.values())

    def expect_order(self, groups):
        """Message n is in the group n % `groups`, and each group's numbers must rise."""
        latest = {}
        with self.path.open("rb") as lines:
            for number in (int(line.split()[0]) for line in lines):
                if (before := latest.get(number % groups, -1)) > number:
                    raise AssertionError(f"Message {number} ran after {before}, of the same group.")
                latest[number % groups] = number
