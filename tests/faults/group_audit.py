"""Holding the journal of a fault run against each promise of groups.

A worker that was frozen past its lease may run a message again, late and beside its successor. So
no check forgives a fault, and each asks only for what holds in spite of such a run.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import inf

from django_delayqueue.core.utils import grouped
from tests.faults.group_plan import (
    EXACTLY_ONCE,
    JOURNAL_FILE,
    MOST_AT_ONCE,
    STARTS_A_SECOND,
    group_of,
    line_of,
    numbers_of,
    queue_of,
)
from tests.faults.plan import LEASE, SECOND_VERSION
from tests.support.records import read_records


@dataclass
class Run:
    """One call of a handler. An entry is a place in the journal, and a time is in milliseconds."""

    numbers: list[int]
    claimed_at: int | None
    started_at: int
    start_entry: int
    ended_at: float = inf
    success_entry: float = inf

    @property
    def group(self):
        return group_of(self.numbers[0])

    @property
    def queue(self):
        return queue_of(self.numbers[0])

    @property
    def leased_until(self):
        """Its place was surely its own until then, even if its worker was frozen or killed."""
        return -inf if self.claimed_at is None else self.claimed_at + 1000 * LEASE


@dataclass
class Steering:
    """A time for which a group was surely paused, or limited to `most` at once."""

    group: str
    most: int
    since: int
    until: float = inf


class GroupAudit:
    def __init__(self, project):
        ledger = defaultdict(list)
        for (text,) in project.query("SELECT e.key FROM testapp_effect e ORDER BY id"):
            what, number = text.split()
            ledger[what].append(int(number))
        self.effects = ledger["group-effect"]
        self.replaced, self.edited = set(ledger["group-replaced"]), set(ledger["group-edited"])
        self.committed = {n for batch in ledger["group-batch"] for n in numbers_of(batch)}
        self.committed |= {n + SECOND_VERSION for n in self.replaced | self.edited}
        self.owed = self.committed - self.replaced
        self._read_journal(project.folder / JOURNAL_FILE)

    def _read_journal(self, path):
        runs, self.offer_entries, self.steerings = {}, {}, []
        for entry, facts in enumerate(read_records(path)):
            if facts["event"] == "committing":
                self.offer_entries |= dict.fromkeys(facts["numbers"], entry)
            elif facts["event"] == "steered":
                self.steerings.append(Steering(facts["group"], facts["most"], facts["at"]))
            elif facts["event"] == "unsteered":
                self.steerings[-1].until = facts["at"]
            elif facts["event"] == "start":
                runs[facts["run"]] = Run(facts["numbers"], facts["claimed_at"], facts["at"], entry)
            else:
                runs[facts["run"]].ended_at = facts["at"]
                runs[facts["run"]].success_entry = entry if facts["succeeded"] else inf
        self.runs = list(runs.values())
        self.by_group = grouped(self.runs, lambda run: run.group)
        self.successes = [run for run in self.runs if run.success_entry < inf]

    def violations(self):
        """The numbers of the messages that break each promise. Empty if all were kept."""
        effects = Counter(self.effects)
        found = {
            "run, yet not committed": {n for r in self.runs for n in r.numbers} - self.committed,
            "lost": {n for n in self.owed if queue_of(n) != "debounced"} - effects.keys(),
            "exactly-once effect repeated": {
                n for n, count in effects.items() if count > 1 and queue_of(n) in EXACTLY_ONCE
            },
            "started before an earlier one had succeeded": set(self._overtakers()),
            "exactly-once effects out of order": set(self._effects_out_of_order()),
            "too many at once": set(self._beyond_concurrency()),
            "too many in a second": set(self._beyond_rate()),
            "past a pause or an override": set(self._beyond_steering()),
            "edit with no run after it": set(self._missed_edits()),
            "newest never delivered": set(self._missed_newest()),
        }
        return {promise: sorted(numbers) for promise, numbers in found.items() if numbers}

    def figures(self):
        return {
            "committed": len(self.committed),
            "groups": len(self.by_group),
            "replaced while claimed": len(self.replaced),
            "edited while claimed": len(self.edited),
            "pauses and overrides": len(self.steerings),
            "runs": len(self.runs),
            "runs that failed or were killed": len(self.runs) - len(self.successes),
            "runs that were killed, or outlived their first lease or message": sum(
                run.ended_at > run.leased_until for run in self.runs
            ),
        }

    def _overtakers(self):
        """A late run repeats a message. It cannot bring about the first start of the next one."""
        started, succeeded = {}, {}
        for run in self.runs:
            for n in run.numbers:
                started.setdefault(n, run.start_entry)
                succeeded[n] = min(succeeded.get(n, inf), run.success_entry)
        for numbers in self._lines(sorted(self.committed), "ordered", "ordered-atomic"):
            turn = -1
            for n in numbers:
                if started.get(n, inf) < turn:
                    yield n
                if n in self.owed:
                    turn = max(turn, succeeded.get(n, inf))

    def _effects_out_of_order(self):
        """Those of a late run are rolled back, so these have no excuse."""
        for numbers in self._lines(self.effects, *EXACTLY_ONCE):
            yield from (n for before, n in pairwise(numbers) if n < before)

    def _beyond_concurrency(self):
        for runs in self.by_group.values():
            leased = [run for run in runs if run.started_at < run.leased_until]
            for run in leased:
                beside = [
                    other
                    for other in leased
                    if other.started_at <= run.started_at < min(other.ended_at, other.leased_until)
                ]
                if len(beside) > MOST_AT_ONCE.get(run.queue, inf):
                    yield run.numbers[0]

    def _beyond_steering(self):
        """A claim that began after the change must heed it, and count the runs from before it."""
        for steering in self.steerings:
            runs = self.by_group.get(steering.group, ())
            leased = [run for run in runs if run.started_at < run.leased_until]
            for run in leased:
                if steering.since < run.claimed_at and run.started_at < steering.until:
                    beside = [
                        other
                        for other in leased
                        if other.started_at
                        <= run.started_at
                        < min(other.ended_at, other.leased_until)
                        # An earlier run whose row has been replaced is in no group any more.
                        if other.claimed_at > steering.since
                        or other.numbers[0] not in self.replaced
                    ]
                    if len({id(each) for each in [run, *beside]}) > steering.most:
                        yield run.numbers[0]

    def _beyond_rate(self):
        """A start is counted at some time between the beginning of its claim and its handler."""
        for runs in self.by_group.values():
            known = [run for run in runs if run.queue == "paced" and run.claimed_at is not None]
            for run in known:
                begin, end = run.claimed_at, run.claimed_at + 1000
                within = [r for r in known if r.claimed_at >= begin and r.started_at < end]
                if len(within) > STARTS_A_SECOND:
                    yield run.numbers[0]

    def _missed_edits(self):
        last_start = {run.group: run.start_entry for run in self.successes}
        for n in self.committed:
            if (
                queue_of(n) == "debounced"
                and last_start.get(group_of(n), -1) < self.offer_entries[n]
            ):
                yield n

    def _missed_newest(self):
        """Of two producers, either may have been the last."""
        newest = {max(numbers) for numbers in self._lines(self.owed, "debounced")}
        newest |= {n for n in self.owed if n >= SECOND_VERSION and queue_of(n) == "debounced"}
        served = {run.group for run in self.successes if run.numbers[0] in newest}
        return (n for n in newest if group_of(n) not in served)

    def _lines(self, numbers, *queues):
        """A second version goes to the back of its group, at a moment that nobody planned."""
        firsts = [n for n in numbers if n < SECOND_VERSION and queue_of(n) in queues]
        return grouped(firsts, line_of).values()
