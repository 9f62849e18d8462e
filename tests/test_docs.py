"""The docs' code runs. A block headed `# shop/x.py` is added to that file, and the rest are run."""

import re

import pytest

from tests.support.tools import ROOT

pytestmark = pytest.mark.once

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGHS = ["README", "quickstart", "lifecycle", "patterns", "reference"]
MODELS = """
from django.db import models

class Order(models.Model):
    email = models.EmailField()
    paid = models.BooleanField(default=False)
"""
SETTINGS = """
from tests.settings import *

INSTALLED_APPS = ["shop"]
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
"""


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in WALKTHROUGHS], ids=lambda p: p.stem)
def test_a_page_can_be_followed(page, make_project, tmp_path):
    files = {"shop/__init__.py": "", "shop/models.py": MODELS, "settings.py": SETTINGS, None: ""}
    for block in python_blocks(page):
        name = re.match(r"# ([\w/]+\.py)", block)
        files[name and name[1]] = files.get(name and name[1], "") + block
    if "django_delayqueue" not in files["settings.py"]:
        files["settings.py"] += 'INSTALLED_APPS += ["django_delayqueue"]'
    script = files.pop(None)
    project = make_project(f"sqlite:///{tmp_path}/docs.sqlite3")
    for name, source in files.items():
        project.add_file(name, source)
    project.add_file("settings.py", files["settings.py"] + "\nROOT_URLCONF = None")

    project.manage("makemigrations", "shop")
    project.migrate().script(script)

    if "shop/queues.py" in files:
        assert "failed" not in project.manage("run_delayqueue_worker", "--burst").stderr
    assert project.query("SELECT * FROM delayed_queue_archive WHERE outcome = 'failed'") == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_imports_and_links_lead_somewhere(page):
    for block in python_blocks(page):
        for module, names in re.findall(r"^from (django_delayqueue\S*) import (.+)", block, re.M):
            exec(f"from {module} import {names}", {})
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
