"""All that the release made public is still there. Adding to it is fine."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache

import pytest

from tests.support.tools import ROOT
from tests.upgrade.surface import PACKAGE, UNSTATED

pytestmark = [pytest.mark.once, pytest.mark.slow]

PUBLIC = "admin apps cron models prometheus signals status task_backend testing"
NAMED_BY_MIGRATIONS = "models.fields models.indexes"
MODULES = (PACKAGE, *[f"{PACKAGE}.{name}" for name in f"{PUBLIC} {NAMED_BY_MIGRATIONS}".split()])


@cache
def surface(code, modules, paths=()):
    done = subprocess.run(
        [sys.executable, "-m", "tests.upgrade.surface", *modules],
        cwd=code,
        env=os.environ | {"PYTHONPATH": f"{code}:{ROOT}"},
        input=json.dumps(paths),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["code"] == str(code)
    return found


def breaks(release, code, modules=MODULES):
    released = surface(release, modules)
    assert set(modules) <= {path.rpartition(".")[0] for path in released["paths"]}
    facts = surface(code, modules, tuple(released["paths"]))["facts"]
    found = []
    for name, old in released["facts"].items():
        if name not in facts:
            found.append(f"{name}: gone")
            continue
        for aspect, value in old.items():
            if aspect == "takes":
                found += [f"{name}: {each}" for each in broken_calls(value, facts[name][aspect])]
            elif (aspect, value, facts[name][aspect]) == ("nargs", None, "*") and " #" in name:
                continue  # a positional argument that took one value still takes one
            elif facts[name][aspect] != value:
                found.append(f"{name}: {aspect} was {value}, is {facts[name][aspect]}")
    return sorted(found)


def broken_calls(old, new):
    by_position = {f"#{each['position']}": each for each in new.values()}
    kept = []
    for name, was in old.items():
        kept.append(now := new.get(name) or by_position.get(name))
        if now is None:
            yield f"{name} is gone"
        elif was["position"] not in (None, now["position"]):
            yield f"{name} has moved"
        elif was["default"] is not None and now["default"] is None:
            yield f"{name} is required"
        elif was["default"] not in (None, UNSTATED, now["default"]):
            yield f"the default of {name} was {was['default']}, is {now['default']}"
    for name, now in new.items():
        if now["default"] is None and not any(now is each for each in kept):
            yield f"{name} is required"


def test_nothing_has_gone_or_changed(release):
    assert breaks(release, ROOT) == []


@pytest.mark.spark
def test_nothing_of_the_pipeline_has_gone_or_changed(release):
    assert breaks(release, ROOT, (f"{PACKAGE}.spark",)) == []


# A file of the release, its text, what replaces that, and the complaint.
BREAKING = [
    ("__init__.py", '    "Topic",\n', "", "django_delayqueue exports Topic: gone"),
    ("__init__.py", ".topics", ".fan_out", "django_delayqueue.topics.Topic: gone"),
    ("signals.py", "message_started =", "started =", "signals.message_started: gone"),
    ("envelope.py", "def is_redelivery", "def again", "Envelope.is_redelivery: gone"),
    ("topics.py", "self.name", "self.title", "Topic.name: gone"),
    ("queues.py", "max_lapses: int = 5", "max_lapses: int = 6", "default of max_lapses was 5"),
    ("queues.py", "def has(self, key: str)", "def has(self, *, key: str)", "key has moved"),
    ("queues.py", "def read(self, key: str)", "def read(self, key: str, db)", "db is required"),
    ("queues.py", "def is_paused", "async def is_paused", "is_paused(): async was False"),
    ("queues.py", "    where: Q | None\n", "", "Queue.poll(): where is gone"),
    ("offers.py", "    expires: Duration | None\n", "", "Topic.publish(): expires is gone"),
    ("offers.py", '"ignored"', '"skipped"', "IGNORED.value: value was ignored"),
    ("results.py", "    total: float | None", "    total: float\n    unit: str = ''", "unpacks"),
    ("retry.py", "class Fail(Exception)", "class Fail(BaseException)", "Fail is a Exception"),
    ("conf.py", "_count(6,", "_count(7,", "DELAYQUEUE[DB_RETRIES]: default was 6"),
    ("checks/queues.py", "E004", "E044", "check delayqueue.E004: gone"),
    ("admin/archive.py", '"errors/"', '"faults/"', "admin archivedmessage/errors/"),
    ("management/subcommands/health.py", '"--local"', '"--here"', "health --local: gone"),
    ("management/commands/delayqueue_pipeline.py", '"dmy", ', "", "--date-order dmy: gone"),
]
HARMLESS = [
    ("__init__.py", "__all__ = [", 'New = 1\n__all__ = ["New",'),
    ("queues.py", "using: str | None = None,", "using: str | None = None, new: int = 0,"),
    ("queues.py", "    where: Q | None\n", "    where: Q | None\n    new: int\n"),
    ("queues.py", "self.suspect_lapses =", "self.new = self.suspect_lapses ="),
    ("queues.py", "def has(self, key: str)", "def has(self, key: str = '', new: int = 0)"),
    ("queues.py", "self.timeout_of =", "self._timeout_of ="),
    ("conf.py", "    NOTIFY:", "    NEW: bool = _flag(True)\n    NOTIFY:"),
    ("management/subcommands/health.py", 'add("--local"', 'add("--new"); add("--local"'),
]


def edited(release, folder, edits):
    shutil.copytree(release, folder, dirs_exist_ok=True)
    for name, old, new, *_ in edits:
        path = folder / PACKAGE / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return folder


def test_each_kind_of_break_is_noticed(release, tmp_path):
    code = edited(release, tmp_path, BREAKING)
    (code / PACKAGE / "topics.py").rename(code / PACKAGE / "fan_out.py")
    found = "\n".join(breaks(release, code))
    assert [complaint for *_, complaint in BREAKING if complaint not in found] == []


def test_an_addition_or_an_internal_change_is_no_break(release, tmp_path):
    assert breaks(release, edited(release, tmp_path, HARMLESS)) == []
