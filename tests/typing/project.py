"""One Django project with an app for each page of the docs, so that a checker starts only once."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.support.tools import ROOT

BLOCK = re.compile(r"^```python\n(?:# (?:shop/)?([\w/]+\.py).*\n)?((?s:.*?))^```", re.M)
# What the pages take for granted.
ORDER = """
from django.db import models as models

class Order(models.Model):
    email = models.EmailField()
    paid = models.BooleanField(default=False)
"""


class Problem(NamedTuple):
    path: str
    line: int
    message: str


def app_of(page):
    return "pages." + re.sub(r"\W", "_", page.removeprefix("docs/").removesuffix(".md").lower())


class Project:
    def __init__(self, folder):
        self.folder = folder
        self._apps = []
        self._sources = {}

    def write(self, name, text, source=None):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent != self.folder:
            (path.parent / "__init__.py").touch()
        path.write_text(text)
        self._sources[path] = source or name

    def source_of(self, path):
        """The page or the example that a file was made from. Their line numbers are the same."""
        return self._sources.get(self.folder / path, str(path))

    def add_page(self, page, builds_on):
        """A block headed `# shop/x.py` goes in the app's x.py, and the others in one script."""
        text, app = (ROOT / page).read_text(), app_of(page)
        files = defaultdict(str)
        if "class Order(" not in text:
            files["order.py"] = ORDER
            files["models.py"] = "from .order import Order as Order, models\n"
        for block in BLOCK.finditer(text):
            name, line = block[1] or "script.py", text.count("\n", 0, block.start(2))
            code = re.sub(r"\bfrom shop\b", f"from {app_of(builds_on)}", block[2])
            if builds_on != page:
                code = code.replace("from .", f"from {app_of(builds_on)}.")
            files[name] += "\n" * (line - files[name].count("\n")) + code
        files.pop("settings.py", None)  # they add to settings that are not shown
        for name, code in files.items():
            self.write(f"{app.replace('.', '/')}/{name}", code, page)
        self._apps.append(app)

    def add_examples(self, paths):
        for path in paths:
            self.write(f"examples/{Path(path).name}", (ROOT / path).read_text(), path)
        self._apps.append("examples")

    def add_settings(self):
        contrib = [f"django.contrib.{name}" for name in ("auth", "contenttypes")]
        self.write("pages/__init__.py", "")
        self.write(
            "settings.py", f"INSTALLED_APPS = {[*contrib, 'django_delayqueue', *self._apps]}"
        )
