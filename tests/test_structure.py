"""What keeps the package easy to enter. import-linter checks the layers."""

import ast
import inspect
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from django_delayqueue import Queue
from django_delayqueue.core.spec import OPTIONS
from django_delayqueue.db.columns import COLUMNS, NAMES
from django_delayqueue.models import DelayedMessage, Queued
from tests.support.tools import ROOT

pytestmark = pytest.mark.once


def run_time_nodes(node):
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from run_time_nodes(child)


def import_graph():
    """What each module imports, inside functions too. Imports for types alone do not count."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "django_delayqueue").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in run_time_nodes(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                named = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else source for name in named} & set(files)
    return graph


def test_no_import_leads_back_to_its_module():
    graph = import_graph()

    assert "django_delayqueue.core.spec" in graph["django_delayqueue.queues"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


ONLY_OFFERS = """
import sys
import django
from django.conf import settings
from django.db import connection

settings.configure(
    INSTALLED_APPS=["django_delayqueue", *sys.argv[1:]],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage

with connection.schema_editor() as editor:
    editor.create_model(DelayedMessage)
Queue("mail").offer("hello", key="k")
print(*sys.modules)
"""
ADMIN = ["django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes"]
NEVER = ["worker", "spark", "campaigns", "task_backend", "testing", "migrations", "prometheus"]
REPORTS = ["admin.reports.overview", "admin.reports.charts", "status.overview"]


@pytest.mark.parametrize(
    ("apps", "unwanted"),
    [
        ([], [*NEVER, "admin", "status", "cron.installing"]),
        (ADMIN, NEVER + REPORTS),
    ],
    ids=["alone", "with the admin"],
)
def test_a_process_that_only_offers_loads_no_worker_spark_or_reports(apps, unwanted):
    command = [sys.executable, "-c", ONLY_OFFERS, *apps]

    loaded = subprocess.check_output(command, cwd=ROOT, text=True).split()

    assert "django_delayqueue.lifecycle.offer" in loaded
    assert [name for name in unwanted if f"django_delayqueue.{name}" in loaded] == []


def test_a_worker_has_loaded_what_steps_import_late():
    tree = ast.parse((ROOT / "django_delayqueue/steps/api.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    late = {node.module or node.names[0].name for node in imports if node.col_offset}
    script = ONLY_OFFERS.replace("print(", "import django_delayqueue.worker.executor; print(")

    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()

    assert "calls" in late
    assert [name for name in late if f"django_delayqueue.steps.{name}" not in loaded] == []


def test_the_list_of_columns_is_the_models():
    assert {"id", *NAMES} == {field.name for field in DelayedMessage._meta.concrete_fields}


def test_so_is_the_part_that_queued_models_have():
    shared = {field.name for field in Queued._meta.fields} - {"lastOutcome"}

    assert shared == {column.name for column in COLUMNS if column.on_queued}


def test_a_queue_takes_the_options_of_a_spec():
    _, *options = inspect.signature(Queue.__init__).parameters.values()

    assert {each.name: each.default for each in options[1:]} == OPTIONS
