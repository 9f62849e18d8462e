"""The second half of tests/run, inside its environment: one pytest a database, side by side."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support import tools
from tests.support.databases import kind_of
from tests.support.processes import Process, unwind_on_signals
from tests.support.selection import listed
from tests.support.servers import SERVERS

PROGRESS = re.compile(r"\[ *\d+%\]$")
GOOD = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def pytest_command(database):
    cache = f"cache_dir={tools.ROOT}/.pytest_cache/{database}"
    return [sys.executable, "-m", "pytest", "-o", cache, *sys.argv[1:]]


class Pass(Process):
    def __init__(self, database, env, folder):
        super().__init__(pytest_command(database), Path(folder, database), env=env)
        self.database = database
        self._shown = 0

    def show_progress(self):
        lines = self.log.split("\n")[:-1]
        for line in filter(PROGRESS.search, lines[self._shown :]):
            print(f"{self.database:<11}{line}", flush=True)
        self._shown = len(lines)

    def split_report(self):
        """What pytest said apart from its progress, and its closing line."""
        *body, closing = self.log.rstrip().split("\n")
        return "\n".join(line for line in body if not PROGRESS.search(line)).rstrip(), closing

    def end(self):
        # An interrupted pytest ends the servers and the workers of its current test.
        self.signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.wait(20)
        self.kill_all()


def left_out_notes(databases):
    wanted = [name for name in (*databases, *tools.FEATURES) if name not in listed("TESTS_WITHOUT")]
    own_url = os.environ.get("DATABASE_URL")
    return [
        f"Left out {'the crash tests of ' if own_url and name in databases else ''}{name}. "
        f"It needs {advice}"
        for name in wanted
        for advice in tools.missing(name)
    ]


def start_databases(names, stack):
    """A URL for each database that this machine can run."""
    urls = {}
    for name in names:
        if name == "sqlite":
            urls[name] = ""
        elif not tools.missing(name):
            urls[name] = stack.enter_context(SERVERS[name](durable=False, max_connections=300)).url
    return urls


def with_a_pass_for_once(environments):
    """These tests take as long as all of SQLite's others, so they get a pass beside them."""
    without = listed("TESTS_WITHOUT")
    if "sqlite" not in environments or "once" in without:
        return environments
    sqlite = environments["sqlite"]
    return environments | {
        "sqlite": sqlite | {"TESTS_WITHOUT": " ".join([*without, "once"])},
        "once": sqlite | {"TESTS_ONLY_ONCE": "1", "TESTS_BRIEF": ""},
    }


def run_side_by_side(environments, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="delayqueue-passes-"))
    passes = []
    for database, env in environments.items():
        passes.append(Pass(database, env, folder))
        stack.callback(passes[-1].end)
    running = True
    while running:
        time.sleep(0.2)
        running = any(each.running for each in passes)
        for each in passes:
            each.show_progress()
    # The worst pass comes last, so that the last line never hides a failure.
    return sorted(passes, key=lambda each: (each.returncode not in GOOD, each.returncode == 0))


def verdict(codes):
    bad = [code for code in codes if code not in GOOD]
    return bad[0] if bad else min(codes)


def main():
    own_url = os.environ.get("DATABASE_URL")
    names = [kind_of(own_url)] if own_url else listed("TESTS_DATABASES")
    notes = left_out_notes(names)
    if notes and listed("TESTS_COMPLETE"):
        return "\n".join([*notes, "With --complete, nothing may be left out."])
    print(*notes, sep="\n", flush=True)
    with ExitStack() as stack:
        urls = {names[0]: own_url} if own_url else start_databases(names, stack)
        if not urls:
            return "None of the chosen databases can run here."
        shared = os.environ | {"TESTS_DATABASES": " ".join(urls)}
        environments = {name: shared | {"DATABASE_URL": url} for name, url in urls.items()}
        if len(urls) == 1:  # It keeps the terminal, for colour and --pdb.
            [(name, env)] = environments.items()
            return subprocess.call(pytest_command(name), env=env)
        passes = run_side_by_side(with_a_pass_for_once(environments), stack)
        reports = {each.database: each.split_report() for each in passes}
    for name, (body, _) in reports.items():
        print(f"\n{name}:\n{body}")
    print("", *notes, sep="\n")
    for name, (_, closing) in reports.items():
        print(f"{name}:\n{closing}")
    return verdict([each.returncode for each in passes])


if __name__ == "__main__":
    unwind_on_signals()
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
