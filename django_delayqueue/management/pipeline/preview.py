"""An import's preview, as text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ..base import printable, table

if TYPE_CHECKING:
    from ...spark.files.layout import Layout
    from ...spark.importing.preview import Preview

LONGEST_BAR = 40
SKIPPED = {
    "finished": "finished",
    "failed": "among the dead letters",
    "cancelled": "cancelled",
    "running": "running",
    "left_out": "on a cancel list",
    "superseded": "offered by others meanwhile",
}


def skipped(counts: Mapping[str, Any]) -> Iterator[str]:
    if found := [f"{counts[name]:,} {why}" for name, why in SKIPPED.items() if counts.get(name)]:
        yield f"Skipped: {', '.join(found)}."


def lines_of(preview: "Preview", layout: "Layout") -> Iterator[str]:
    yield (
        f"{preview.new:,} new, {preview.replaced:,} replaced, {preview.unchanged:,} unchanged, "
        f"{preview.refused:,} refused."
    )
    yield from skipped(asdict(preview))
    if preview.held:
        yield f"Held until the hold is lifted: {preview.held:,}."
    if preview.new or preview.replaced:
        yield from _times(preview, layout)
    if preview.samples:
        yield "\nAs the handler will get them:"
        yield from map(_sample, preview.samples)


def _times(preview: "Preview", layout: "Layout") -> Iterator[str]:
    if preview.earliest is None:
        yield "Every message is due at once, since neither --at nor --all-at was given."
        return
    source = f" from the column {layout.at!r}," if layout.at else ""
    yield f"\nDue times,{source} shown in {preview.tz}:"
    yield f"  The earliest is {_time(preview.earliest)}, and the latest {_time(preview.latest)}."
    overdue = f", with {preview.overdue:,} overdue" if preview.overdue else ""
    yield f"  Due at once: {preview.at_once:,}{overdue}."
    if bars := preview.histogram:
        scale = LONGEST_BAR / max(bars.values())
        rows = [["", label, f"{n:,}", "#" * math.ceil(n * scale)] for label, n in bars.items()]
        yield table(rows, right=[2])


def _sample(sample: dict[str, Any]) -> str:
    facts = [f"key {sample['key']!r}", f"due {_time(sample['due'])}"]
    facts += [f"{name} {sample[name]!r}" for name in ("priority", "group") if sample[name]]
    return f"  {', '.join(facts)}\n    {printable(sample['payload'])}"


def _time(moment: datetime | None) -> str:
    return "at once" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}"
