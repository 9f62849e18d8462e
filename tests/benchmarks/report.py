"""A scenario's results as Markdown, and their place in the docs."""

import inspect
import os
import platform
from dataclasses import dataclass

from tests.benchmarks.chart import chart
from tests.benchmarks.results import Figures, Target, rounded


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figures_table(figures):
    def cell(name):
        values = figures.samples[name]
        spread = f" ({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""
        return rounded(figures[name]) + spread

    return table([figures.title, figures.unit], [[name, cell(name)] for name in figures.samples])


def targets_table(targets):
    rows = [
        [t.what, rounded(t.measured), t.bound, "met" if t.met else "**missed**"] for t in targets
    ]
    return table(["Target", "Measured", "Wanted", "Result"], rows)


def machine():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{os.cpu_count()} {platform.machine()} cores and {memory:.0f} GiB, {platform.system()}"


@dataclass(frozen=True)
class Section:
    name: str
    description: str
    results: list
    command: str
    versions: dict[str, str]

    def only(self, kind):
        return [result for result in self.results if isinstance(result, kind)]

    def markdown(self, image=None):
        title, _, method = inspect.cleandoc(self.description).partition("\n\n")
        title = title.rstrip(".")
        versions = {"Python": platform.python_version()} | self.versions
        software = ", ".join(f"{name} {version}" for name, version in versions.items())
        parts = [
            f"## {title}",
            method,
            image and f"![{title}]({image})",
            *map(figures_table, self.only(Figures)),
            self.only(Target) and targets_table(self.only(Target)),
            f"`{self.command}` on {machine()}; {software}.",
        ]
        return "\n\n".join(filter(None, parts))

    def write_into(self, page):
        """Replace this scenario's part of the page, or append it. Other text there stays."""
        image = f"{page.stem}/{self.name}.svg"
        (page.parent / page.stem).mkdir(parents=True, exist_ok=True)
        (page.parent / image).write_text(chart(self.only(Figures)))
        start, end = f"<!-- {self.name} -->", f"<!-- end of {self.name} -->"
        text = page.read_text() if page.exists() else "# Benchmarks\n"
        if start not in text:
            text += f"\n{start}{end}\n"
        before, after = text[: text.index(start)], text[text.index(end) :]
        page.write_text(f"{before}{start}\n{self.markdown(image)}\n{after}")
