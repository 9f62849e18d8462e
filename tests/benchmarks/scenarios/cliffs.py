"""Every feature through every interface, on every database, beside version 0.2.0.

A cell gives 0.2.0's figure, this code's, and how that compares with its yardstick. The drains are
those of one worker at its defaults, with an empty handler, from the first handler's start to the
last one's, or for 1.5 s if they take longer. Their yardstick is the plain drain, unless a row names
another. The calls are made one after another on queues with `keep`, and their yardstick is a bare
INSERT through Django. `--scale 10` makes every backlog ten times as large.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

from tests import settings
from tests.benchmarks.bench import TITLES
from tests.benchmarks.cliffs import calls, drains
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Table, rounded
from tests.benchmarks.scenarios import exactly_once, steps_jobs

SITE = OURS.but(
    "now",
    apps=[app for app in settings.INSTALLED_APPS if app != "tests.testapp"],
    settings={"MIDDLEWARE": settings.MIDDLEWARE, "ROOT_URLCONF": settings.ROOT_URLCONF},
)
RELEASED = SITE.but("0.2.0", is_release=True)
EXTRAS = ["mysql"]
BARE_LARGE, BARE_EXACTLY_ONCE = "A bare loop, 20 KB", "A bare loop, exactly once"
ABSURD = "Absurd, five steps"
TRICKLES = {"An idle worker": 0, "A trickle of 100 a second": 100}
YARDSTICKS = {
    "Exactly once": BARE_EXACTLY_ONCE,
    "Payloads of 20 KB": BARE_LARGE,
    "Jobs of five steps": ABSURD,
}
NEW = {"Isolated"}


def measure_worker(bench, trial, database):
    """What runs beside a worker, by name. Each is a function that measures it."""
    found = {
        name: partial(drains.drain, trial, name, bench.size(case.count))
        for name, case in drains.DRAINS.items()
        if not (name in NEW and trial.contender.is_release)
    }
    found |= {name: partial(drains.trickle, trial, rate) for name, rate in TRICKLES.items()}
    if not trial.contender.is_release:
        found[BARE_EXACTLY_ONCE] = partial(bare, trial, exactly_once.bare_loop, 1500, True)
    if not trial.contender.is_release and database == "postgresql":
        found[BARE_LARGE] = partial(bare, trial, drains.bare_drain_of_large_payloads, 4000)
        found[ABSURD] = partial(absurd, bench)
    return found


def bare(trial, function, *arguments):
    drains.DRAINS["Plain"].declare(trial)
    return trial.call(function, *arguments)


def absurd(bench):
    with bench.trial(steps_jobs.ABSURD) as trial:
        return trial.drain(500)


def measure(bench, database, samples):
    """Add one round's figures to `samples[name][database, is_release]`."""

    def add(trial, name, value):
        samples[name][database, trial.contender.is_release].append(value)
        print(f"  {database}, {trial.contender}, {name}: {rounded(value)}", file=sys.stderr)

    chosen = {name for name in [*drains.DRAINS, *TRICKLES, *calls.CALLS] if bench.wants(name)}
    chosen |= {yardstick_of(name, database) for name in chosen}
    with ExitStack() as stack:
        contenders = [SITE] if bench.alone else [SITE, RELEASED]
        trials = [stack.enter_context(bench.trial(each, database)) for each in contenders]
        work = [measure_worker(bench, trial, database) for trial in trials]
        for name in work[0]:
            for trial, functions in zip(trials, work, strict=True):
                if name in chosen and name in functions:
                    add(trial, name, functions[name]())
        for trial in trials if (names := [name for name in calls.CALLS if name in chosen]) else ():
            trial.redeclare(calls.QUEUES, drains.TASKS)
            for name, value in trial.call(calls.measure, names, bench.scale).items():
                add(trial, name, value)


def yardstick_of(name, database):
    if name in calls.CALLS:
        return calls.BARE
    if name in YARDSTICKS and (database == "postgresql" or name == "Exactly once"):
        return YARDSTICKS[name]
    return "Plain" if name in drains.DRAINS else None


def cell(samples, name, database):
    before, now = (samples[name][database, is_release] for is_release in (True, False))
    text = " → ".join(rounded(median(values)) for values in (before, now) if values)
    if (yardstick := yardstick_of(name, database)) in (None, name):
        return text
    ratio = median(now) / median(samples[yardstick][database, False])
    return f"{text} ({ratio:.1%})" if yardstick == "Plain" else f"{text} ({ratio:.2f} times)"


def run(bench):
    samples = defaultdict(lambda: defaultdict(list))
    for database in bench.databases:
        for _ in range(bench.rounds or 1):
            measure(bench, database, samples)
    units = dict.fromkeys(calls.CALLS, "ms") | dict.fromkeys(TRICKLES, "processor's ms a second")
    rows = [
        [name, units.get(name, "a second"), *(cell(samples, name, db) for db in bench.databases)]
        for name in list(samples)
    ]
    yield Table(["Work", "Unit", *(TITLES[database] for database in bench.databases)], rows)
