"""The docs' code runs. A block headed `# shop/x.py` is added to that file, and the rest are run."""

import re

import django
import pytest

from tests.support.tools import ROOT

pytestmark = pytest.mark.once

DOCS = ROOT / "docs"
MANUAL = {
    page.relative_to(DOCS).with_suffix("").as_posix(): page for page in sorted(DOCS.rglob("*.md"))
}
PAGES = {"../README": ROOT / "README.md", **MANUAL}
MODELS = """
from django.db import models

class Order(models.Model):
    email = models.EmailField()
    paid = models.BooleanField(default=False)
"""
SETTINGS = """
from tests.settings import *

INSTALLED_APPS = [app for app in INSTALLED_APPS if app.startswith("django.")] + ["shop"]
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
"""
CUSTOMERS = """
from django_delayqueue.spark import session

row = "a", 7, "a@example.com", "teapot", "2041-03-14 09:00", "Europe/Berlin"
names = ["shop", "customer", "email", "voucher", "send_at", "zone"]
session().createDataFrame([row], names).createTempView("customers")
"""


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture
def follow(make_project, tmp_path):
    """Makes the project that these pages describe. Returns it with their remaining code."""

    def follow(*names):
        files = {"shop/__init__.py": "", "shop/models.py": MODELS, "settings.py": SETTINGS}
        for block in [block for name in names for block in python_blocks(PAGES[name])]:
            if django.VERSION < (6, 0):
                block = block.replace("django.tasks", "django_tasks")
            heading = re.match(r"# ([\w/]+\.py)", block)
            path = heading[1] if heading else "script"
            files[path] = files.get(path, "") + block
        if '"django_delayqueue"' not in files["settings.py"]:
            files["settings.py"] += 'INSTALLED_APPS += ["django_delayqueue"]'
        script = files.pop("script", "")
        project = make_project(f"sqlite:///{tmp_path}/docs.sqlite3")
        for path, source in files.items():
            project.add_file(path, source)
        project.manage("makemigrations", "shop")
        return project.migrate(), script

    return follow


def outcomes(project):
    return [outcome for (outcome,) in project.query("SELECT outcome FROM delayed_queue_archive")]


@pytest.mark.parametrize(
    "name",
    [
        "../README",
        "quickstart",
        "guarantees",
        "keys",
        "groups",
        "limits",
        "control",
        "retries",
        "routing",
        "tasks",
        "schedules",
        "own-tables",
        "workflows",
        "payloads",
        "secrets",
    ],
)
def test_a_page_can_be_followed_as_far_as_a_worker(follow, name):
    project, script = follow(name)
    project.script(script)

    assert "failed" not in project.manage("run_delayqueue_worker", "--burst").stderr
    assert "failed" not in outcomes(project)


@pytest.mark.parametrize(
    "name",
    [
        "middleware",
        "polling",
        "monitoring",
        "databases",
        "queues",
        "settings",
    ],
)
def test_a_pages_snippets_run(follow, name):
    project, script = follow(name)
    assert project.script(script).stderr == ""


def test_the_results_page(follow):
    project, script = follow("results")
    worker = project.worker()
    project.script(script)
    worker.wait_for_log("sales has 3 rows")


def test_the_testing_page(follow):
    project, _ = follow("testing")
    assert "Ran 1 test" in project.manage("test", "shop").stderr


def test_the_admin_page(follow):
    project, _ = follow("own-tables", "admin")
    assert "no issues" in project.manage("check").stdout


@pytest.mark.spark
@pytest.mark.readstream
def test_the_pipelines_pages(follow):
    project, script = follow("spark", "campaigns")
    checks = "assert spark.read.parquet('handled').count() == 1000"
    project.script(CUSTOMERS + script + checks, timeout=600)
    assert project.query("SELECT pKey, campaign FROM delayed_queue") == [("spring/a/7", "spring")]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_imports_and_links_lead_somewhere(page):
    for block in python_blocks(page):
        for module, names in re.findall(r"^from (django_delayqueue\S*) import (.+)", block, re.M):
            if not module.startswith("django_delayqueue.spark"):  # it has its own test, above
                exec(f"from {module} import {names}", {})
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)\.md\)", MANUAL["README"].read_text())
    assert {"README", *listed} == MANUAL.keys()


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", MANUAL["architecture"].read_text())
    folders = [ROOT, ROOT / "django_delayqueue", *(ROOT / "django_delayqueue").iterdir()]

    assert len(paths) > 50
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []
