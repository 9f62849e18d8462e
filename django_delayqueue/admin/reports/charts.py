"""Bar charts over time, drawn as SVG by a template."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.utils import dateformat

from ...core import clock
from .. import display

HEIGHT = 100
LEAST_HEIGHT = 2
TICKS = 4


@dataclass(frozen=True)
class Block:
    """A bar, or one layer of it."""

    value: float
    colour: str = ""
    """The state whose colour it takes, if not the chart's."""
    url: str | None = None
    text: str = ""
    """What its link opens."""


@dataclass(frozen=True)
class Bar:
    start: int
    text: str
    blocks: Sequence[Block]

    @property
    def value(self) -> float:
        return sum(block.value for block in self.blocks)


@dataclass(frozen=True)
class Chart:
    colour: str
    title: str
    summary: str
    bars: Sequence[Bar]
    show: Callable[[float], str]
    """Words for a height."""
    line: Sequence[float] = ()
    """A second series, drawn over the bars."""
    legend: Sequence[tuple[str, str]] = ()
    """Colours and their meanings."""
    note: str = ""

    @cached_property
    def top(self) -> float:
        return max([*(bar.value for bar in self.bars), *self.line])

    @property
    def scale(self) -> str:
        return self.show(self.top)

    @property
    def ticks(self) -> list[str]:
        return [_time(bar.start) for bar in self.bars[:: len(self.bars) // TICKS]]

    @property
    def points(self) -> str:
        return polyline(self.line, self.top)

    def columns(self) -> Iterator[dict[str, Any]]:
        """Coordinates are formatted here, because a template might localize them."""
        top = self.top
        for index, bar in enumerate(self.bars):
            blocks, y, time = [], float(HEIGHT), _time(bar.start)
            for block in bar.blocks:
                if block.value:
                    height = max(HEIGHT * block.value / top, LEAST_HEIGHT)
                    y -= height
                    blocks.append({"y": f"{y:.1f}", "height": f"{height:.1f}", "of": block})
            yield {"x": str(index), "time": time, "text": bar.text, "blocks": blocks}


def polyline(values: Sequence[float], top: float) -> str:
    """The points of a line through the middle of each column."""
    heights = [HEIGHT * value / (top or 1) for value in values]
    return " ".join(f"{index + 0.5},{HEIGHT - height:.0f}" for index, height in enumerate(heights))


def simple_bars(
    starts: Sequence[int], values: Sequence[float], show: Callable[[float], str]
) -> list[Bar]:
    return [Bar(at, show(value), [Block(value)]) for at, value in zip(starts, values, strict=True)]


def _time(ms: int) -> str:
    return dateformat.format(display.local(clock.to_datetime(ms)), "H:i")
