"""Holding what a fault run has left behind against each guarantee."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.benchmarks.handled import Handled
from tests.faults.plan import BATCH, GUARANTEES, SECOND_VERSION, queue_of


@dataclass
class Audit:
    committed: set[int]
    replaced: set[int]
    confirmed: set[int]
    """Those whose commit the producer was told of."""
    runs: Counter
    """Starts of a handler, noted in a file that no rollback or crash undoes."""
    effects: Counter
    archived: Counter

    @classmethod
    def of(cls, project):
        ledger = defaultdict(list)
        for (text,) in project.query("SELECT e.key FROM testapp_effect e"):
            what, number = text.split()
            ledger[what].append(int(number))
        confirmed = [each["confirmed"] for each in project.records() if "confirmed" in each]
        lines = Handled(project.folder).path.read_bytes().splitlines()
        archived = project.query("SELECT payload FROM delayed_queue_archive")
        return cls(
            committed=_numbers(ledger["batch"]) | {n + SECOND_VERSION for n in ledger["replaced"]},
            replaced=set(ledger["replaced"]),
            confirmed=_numbers(confirmed),
            runs=Counter(int(line.split()[0]) for line in lines),
            effects=Counter(ledger["effect"]),
            archived=Counter(int(payload) for (payload,) in archived),
        )

    def violations(self, most_lost):
        """The numbers of the messages that break each promise. Empty if all were kept."""
        owed = self.committed - self.replaced
        lost = {n for n in _under("at-most-once", owed) if not self.runs[n]}
        batched = {n for n in self.committed if queue_of(n) == "batched"}
        found = {
            "confirmed, yet not committed": self.confirmed - self.committed,
            "run, yet not committed": self.runs.keys() - self.committed,
            "lost": owed - _under("at-most-once", owed) - self.effects.keys(),
            "exactly-once effect repeated": _repeated("exactly-once", self.effects),
            "at-most-once run repeated": _repeated("at-most-once", self.runs),
            "at-most-once lost, beyond those running": lost if len(lost) > most_lost else (),
            "history differs": {n for n in batched if self.archived[n] != self.effects[n]},
        }
        return {promise: sorted(numbers) for promise, numbers in found.items() if numbers}

    def figures(self):
        owed = self.committed - self.replaced
        return {
            "committed": len(self.committed),
            "replaced while claimed": len(self.replaced),
            "at-least-once with repeated effects": len(_repeated("at-least-once", self.effects)),
            "exactly-once run again": len(_repeated("exactly-once", self.runs)),
            "at-most-once never run": len(_under("at-most-once", owed) - self.runs.keys()),
        }


def _numbers(batches):
    return {n for batch in batches for n in range(batch * BATCH, (batch + 1) * BATCH)}


def _under(guarantee, numbers):
    return {n for n in numbers if GUARANTEES[queue_of(n)] == guarantee}


def _repeated(guarantee, counts):
    return {n for n in _under(guarantee, counts) if counts[n] > 1}
