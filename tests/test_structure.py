"""What keeps the package easy to enter. import-linter checks the layers."""

import ast
import inspect
from importlib.util import resolve_name

import pytest

from django_delayqueue import Queue
from django_delayqueue.core.spec import OPTIONS
from django_delayqueue.dialects.columns import COLUMNS, NAMES
from django_delayqueue.models import DelayedMessage, Queued
from tests.support.tools import ROOT

pytestmark = pytest.mark.once


def import_graph():
    """Every import counts, also one that is only for types or inside a function."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "django_delayqueue").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                named = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else source for name in named} & set(files)
    return graph


def reachable(graph, start):
    found, todo = set(), [start]
    while todo:
        new = graph[todo.pop()] - found
        found |= new
        todo += new
    return found


def test_no_ring_of_imports_has_more_than_ten_files():
    graph = import_graph()
    reach = {module: reachable(graph, module) for module in graph}
    rings = [{other for other in reach[module] if module in reach[other]} for module in graph]

    assert "django_delayqueue.core.spec" in reach["django_delayqueue.queues"]
    assert len(largest := max(rings, key=len)) <= 10, sorted(largest)


def test_the_list_of_columns_is_the_models():
    assert {"id", *NAMES} == {field.name for field in DelayedMessage._meta.concrete_fields}


def test_so_is_the_part_that_queued_models_have():
    shared = {field.name for field in Queued._meta.fields} - {"lastOutcome"}

    assert shared == {column.name for column in COLUMNS if column.on_queued}


def test_a_queue_takes_the_options_of_a_spec():
    _, *options = inspect.signature(Queue.__init__).parameters.values()

    assert {each.name: each.default for each in options[1:]} == OPTIONS
