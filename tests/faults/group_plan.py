"""The part of the plan that is about groups. Their messages are numbered apart from the others."""

from tests.faults.plan import SECOND_VERSION

JOURNAL_FILE = "journal.jsonl"
"""Offers, starts and ends, in the order that they happened. No rollback or crash undoes it."""
PRODUCERS = 2
"""They take the batches in turn. The second keeps each transaction open for a while."""
BATCH = 21
BATCHES_OF_A_GROUP = 4
"""Then new groups begin, so that there are always some that are at their last message."""
STARTS_A_SECOND = 4

GROUPS = {
    "ordered": {"ordered": True},
    "ordered-atomic": {"ordered": True},
    "ordered-batched": {"ordered": True},
    "narrow": {"concurrency": 2},
    "paced": {"rate": f"{STARTS_A_SECOND}/s"},
    "debounced": {"debounce": 0.1, "max_wait": 0.5},
    "debounced-batched": {"debounce": 0.1},
}
EXACTLY_ONCE = ("ordered-atomic", "ordered-batched", "debounced-batched")
MOST_AT_ONCE = {name: 1 for name in GROUPS if name != "paced"} | {"narrow": 2}
_NAMES = list(GROUPS)


def numbers_of(batch):
    return range(batch * BATCH, (batch + 1) * BATCH)


def queue_of(number):
    return _NAMES[number % SECOND_VERSION % len(_NAMES)]


def group_of(number):
    """No two queues share the name of a group."""
    return f"{queue_of(number)}/{number % SECOND_VERSION // BATCH // BATCHES_OF_A_GROUP}"


def line_of(number):
    """Order is promised among the messages that one producer has offered to one group."""
    return group_of(number), number // BATCH % PRODUCERS
