"""A scenario's results as Markdown: in full for the terminal, and as one table for the docs."""

import inspect
import os
import platform
import tomllib
from dataclasses import dataclass

from tests.benchmarks.chart import chart
from tests.benchmarks.results import Figures, Table, Target, rounded
from tests.support.tools import ROOT


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figures_table(columns):
    """A row for each contender. Only a table of one column has room for the ranges."""

    def cell(figures, name):
        values = figures.samples[name]
        if len(values) == 1 or len(columns) > 1:
            return rounded(figures[name])
        return f"{rounded(figures[name])} ({rounded(min(values))} to {rounded(max(values))})"

    header = ["", *(f"{figures.title} ({figures.unit})" for figures in columns)]
    rows = [[name, *(cell(figures, name) for figures in columns)] for name in columns[0].samples]
    return table(header, rows)


def targets_table(targets):
    rows = [
        [t.what, rounded(t.measured), t.bound, "met" if t.met else "**missed**"] for t in targets
    ]
    return table(["Target", "Measured", "Wanted", "Result"], rows)


def machine():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{os.cpu_count()} {platform.machine()} cores and {memory:.0f} GiB, {platform.system()}"


def our_version():
    """That of the checkout, which the benchmarks run without installing it."""
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@dataclass(frozen=True)
class Section:
    name: str
    description: str
    results: list
    command: str
    versions: dict[str, str]

    def only(self, kind):
        return [result for result in self.results if isinstance(result, kind)]

    def markdown(self):
        """Everything that was measured, with its method."""
        title, _, method = inspect.cleandoc(self.description).partition("\n\n")
        parts = [
            f"## {title.rstrip('.')}",
            method,
            *(figures_table([figures]) for figures in self.only(Figures)),
            *(table(each.header, each.rows) for each in self.only(Table)),
            self.only(Target) and targets_table(self.only(Target)),
            self.conditions(),
        ]
        return "\n\n".join(filter(None, parts))

    def conditions(self):
        versions = {"django-delayqueue": our_version(), "Python": platform.python_version()}
        software = ", ".join(" ".join(each) for each in (versions | self.versions).items())
        return f"`{self.command}` on {machine()}; {software}."

    def write_into(self, page):
        """Replace this scenario's table and chart, and return whether the page has them."""
        start, end = f"<!-- {self.name} -->", f"<!-- end of {self.name} -->"
        text, figures = page.read_text(), self.only(Figures)
        if start not in text:
            return False
        before, after = text[: text.index(start)], text[text.index(end) :]
        laid_out = [table(each.header, each.rows) for each in self.only(Table)]
        body = "\n\n".join([*(laid_out or [figures_table(figures)]), self.conditions()])
        page.write_text(f"{before}{start}\n{body}\n{after}")
        image = f"{page.stem}/{self.name}.svg"
        if f"]({image})" in text:
            (page.parent / image).write_text(chart(figures))
        return True
