"""Every feature through every interface, beside version 0.2.0.

A cell gives 0.2.0's figure, this code's, and how that compares with its yardstick. The drains are
those of one worker at its defaults, with an empty handler, from the first handler's start until the
last ack is stored, or for 1.5 s if they take longer. Their yardstick is the plain drain, unless a
row names another. The calls are made one after another on queues with `keep`, and their yardstick
is a bare INSERT through Django. Those two yardsticks are measured three times, and the rest once.

All rows run on PostgreSQL, and a few on the other databases. `--only .` runs all on all, and
`--scale 10` makes every backlog ten times as large.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from tests import settings
from tests.benchmarks.bench import TITLES
from tests.benchmarks.cliffs import calls, drains, idle, yardsticks
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Table, Target, rounded

SITE = OURS.but(
    "now",
    apps=[app for app in settings.INSTALLED_APPS if app != "tests.testapp"],
    settings={"MIDDLEWARE": settings.MIDDLEWARE, "ROOT_URLCONF": settings.ROOT_URLCONF},
)
RELEASED = SITE.but("0.2.0", is_release=True)
EXTRAS = ["mysql"]

PLAIN = "Plain"
UNITS = {
    **dict.fromkeys([*drains.DRAINS, *yardsticks.ALL], "a second"),
    **idle.UNITS,
    **dict.fromkeys(calls.CALLS, "ms"),
}
YARDSTICKS = {
    **dict.fromkeys(drains.DRAINS, PLAIN),
    **dict.fromkeys(calls.CALLS, calls.BARE),
    "Exactly once": yardsticks.BARE_EXACTLY_ONCE,
    "Payloads of 20 KB": yardsticks.BARE_LARGE,
    "Jobs of five steps": yardsticks.ABSURD,
}
# As multiples of their yardsticks: at least for a drain, and at most for a call.
TARGETS_ON_POSTGRESQL = {
    "One ordered group": 0.03,
    "concurrency=1": 0.1,
    "concurrency=4": 0.1,
    "500 groups with a far rate": 0.1,
    "threads=2": 0.3,
    "At most once": 0.06,
    "Exactly once": 0.9,
    "LocaleMiddleware": 0.5,
    "Payloads of 20 KB": 0.7,
    "Jobs of five steps": 4,
}
TARGETS_EVERYWHERE = {
    "500 ordered groups": 0.2,
    "offer, with a key": 3,
    "poll and ack": 5,
    "poll and ack, in an ordered group": 10,
    "cancel": 6,
    "drop": 3,
    "result": 3,
}
ON_EVERY_DATABASE = {*TARGETS_EVERYWHERE, "One ordered group", yardsticks.TASKS_DB}


def chosen_rows(bench, database):
    chosen = set(filter(bench.wants, UNITS))
    if database != "postgresql":
        chosen -= yardsticks.ONLY_ON_POSTGRESQL
        chosen &= set(UNITS) if bench.only else ON_EVERY_DATABASE
    return chosen | {yardstick_of(name, database) for name in chosen} - {None}


def yardstick_of(name, database):
    found = YARDSTICKS.get(name)
    return PLAIN if found in yardsticks.ONLY_ON_POSTGRESQL and database != "postgresql" else found


def thrice(yardstick, names):
    """Put a yardstick before, among and after the others, since the machine's speed drifts."""
    if yardstick not in names:
        return names
    others = [name for name in names if name != yardstick]
    half = len(others) // 2
    return [yardstick, *others[:half], yardstick, *others[half:], yardstick]


def measure(bench, database):
    """Yield one round's figures, each after its row's name and whether it is the release's."""
    chosen = chosen_rows(bench, database)

    def among(names):
        return [name for name in names if name in chosen]

    with ExitStack() as stack:
        contenders = [SITE] if bench.alone else [SITE, RELEASED]
        trials = [stack.enter_context(bench.trial(each, database)) for each in contenders]
        for name in thrice(PLAIN, among(drains.DRAINS)):
            case = drains.DRAINS[name]
            for trial in trials[: 1 if case.is_new else None]:
                rate = drains.drain(trial, name, bench.size(case.count))
                yield name, trial.contender.is_release, rate
            if (yardstick := yardstick_of(name, database)) in yardsticks.ALL:
                chosen.remove(yardstick)
                yield yardstick, False, yardsticks.ALL[yardstick](bench, trials[0], database)
        for name in among(yardsticks.ALL):
            yield name, False, yardsticks.ALL[name](bench, trials[0], database)
        for trial in trials:
            found = list(idle.measure(trial).items()) if among(idle.UNITS) else []
            if names := thrice(calls.BARE, among(calls.CALLS)):
                trial.redeclare(calls.QUEUES, drains.TASKS)
                found += trial.call(calls.measure, names, bench.scale)
            yield from ((name, trial.contender.is_release, value) for name, value in found)


class Samples:
    def __init__(self):
        self.values = defaultdict(list)
        """By row, database, and whether they are the release's."""

    def add(self, database, name, is_release, value):
        self.values[name, database, is_release].append(value)
        code = RELEASED if is_release else SITE
        print(f"  {database}, {code}, {name}: {rounded(value)}", file=sys.stderr)

    def figure(self, name, database, is_release=False):
        values = self.values.get((name, database, is_release))
        return values and median(values)

    def ratio(self, name, database):
        return self.figure(name, database) / self.figure(yardstick_of(name, database), database)

    def cell(self, name, database):
        both = self.figure(name, database, is_release=True), self.figure(name, database)
        text = " → ".join(rounded(each) for each in both if each is not None)
        if not text or (yardstick := yardstick_of(name, database)) in (None, name):
            return text
        ratio = self.ratio(name, database)
        return f"{text} ({ratio:.1%})" if yardstick == PLAIN else f"{text} ({rounded(ratio)} times)"

    def targets(self, database):
        wanted = TARGETS_EVERYWHERE | (TARGETS_ON_POSTGRESQL if database == "postgresql" else {})
        for name, bound in wanted.items():
            if self.figure(name, database):
                what = f"{name}, on {TITLES[database]}, beside: {yardstick_of(name, database)}"
                limit = {"at_most" if name in calls.CALLS else "at_least": bound}
                yield Target(what, self.ratio(name, database), **limit)


def run(bench):
    samples = Samples()
    for database in bench.databases:
        for _ in range(bench.rounds or 1):
            for found in measure(bench, database):
                samples.add(database, *found)
    rows = [
        [name, unit, *(samples.cell(name, database) for database in bench.databases)]
        for name, unit in UNITS.items()
    ]
    header = ["Work", "Unit", *(TITLES[database] for database in bench.databases)]
    yield Table(header, [row for row in rows if any(row[2:])])
    for database in bench.databases:
        yield from samples.targets(database)
