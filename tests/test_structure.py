"""What keeps the package easy to enter. import-linter checks the layers."""

import ast
import inspect
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from django_delayqueue import Queue
from django_delayqueue.core.spec import OPTIONS
from django_delayqueue.db.columns import COLUMNS, NAMES
from django_delayqueue.models import DelayedMessage, Queued
from tests.support.tools import ROOT

pytestmark = pytest.mark.once


def import_graph():
    """What each module imports as it loads. Imports that are only for types do not count."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "django_delayqueue").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                named = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else source for name in named} & set(files)
    return graph


def test_no_import_leads_back_to_its_module():
    graph = import_graph()

    assert "django_delayqueue.core.spec" in graph["django_delayqueue.queues"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def test_the_list_of_columns_is_the_models():
    assert {"id", *NAMES} == {field.name for field in DelayedMessage._meta.concrete_fields}


def test_so_is_the_part_that_queued_models_have():
    shared = {field.name for field in Queued._meta.fields} - {"lastOutcome"}

    assert shared == {column.name for column in COLUMNS if column.on_queued}


def test_a_queue_takes_the_options_of_a_spec():
    _, *options = inspect.signature(Queue.__init__).parameters.values()

    assert {each.name: each.default for each in options[1:]} == OPTIONS
