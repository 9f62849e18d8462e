"""What a scenario yields."""

from dataclasses import dataclass
from statistics import median


def rounded(value):
    """To three significant figures, which is more than any of these measurements deserves."""
    return f"{float(f'{value:.3g}'):,.6f}".rstrip("0").rstrip(".")


@dataclass(frozen=True)
class Figures:
    """One quantity, with every round's value for each contender. It becomes a table and bars."""

    title: str
    unit: str
    samples: dict[str, list[float]]

    def __getitem__(self, contender):
        return median(self.samples[str(contender)])

    def ratio(self, contender, other):
        return self[contender] / self[other]


def pick(samples, key):
    """One quantity out of samples that are dicts."""
    return {name: [sample[key] for sample in rounds] for name, rounds in samples.items()}


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        if self.at_most is None:
            return self.measured >= self.at_least
        return self.measured <= self.at_most

    @property
    def bound(self):
        if self.at_most is None:
            return f"{rounded(self.at_least)} or more"
        return f"{rounded(self.at_most)} or less"


@dataclass(frozen=True)
class Table:
    """Results that a scenario has laid out itself."""

    header: list[str]
    rows: list[list[str]]
