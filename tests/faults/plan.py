"""What the test and the project's processes agree on. A message's payload is its number."""

import os

SEED = int(os.environ.get("FAULT_SEED", "1"))
"""It picks the faults, the slow and failing messages, and the chances of the workflows."""
LEASE = 1
WORKERS = 3
THREADS = 4
BATCH = 50
"""Numbers offered in one transaction."""
SECOND_VERSION = 100_000_000
"""Added to a number, for the message that replaces it under the same key."""
ALLOWANCE_FILE = "allowance.txt"
KEY_JOURNAL_FILE = "keys.jsonl"

GUARANTEES = {
    "plain": "at-least-once",
    "async": "at-least-once",
    "atomic": "exactly-once",
    "batched": "exactly-once",
    "once": "at-most-once",
    "limited": "at-least-once",
    "metered": "exactly-once",
}
LIMITS = {"limited": {"concurrency": 6}, "metered": {"rate": "500/s"}}
_NAMES = list(GUARANTEES)


def queue_of(number):
    return _NAMES[number % SECOND_VERSION % len(_NAMES)]


def is_picked(number, one_in):
    """Whether this run's seed singles out the message."""
    return (number + SEED) % one_in == 0
