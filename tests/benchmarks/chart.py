"""Bars as SVG, on a background of their own so that they read on light and dark pages."""

from html import escape

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import rounded

WIDTH, LABELS, LONGEST_BAR, ROW = 760, 310, 380, 24


def text(x, y, content, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(content)}</text>'


def chart(all_figures):
    shapes, y = [], 0
    for figures in all_figures:
        y += ROW + 8
        shapes.append(text(12, y, f"{figures.title} ({figures.unit})", 'font-weight="bold"'))
        largest = max(figures[name] for name in figures.samples) or 1
        for name in figures.samples:
            y += ROW
            length = max(LONGEST_BAR * figures[name] / largest, 1)
            colour = "#0c7c59" if name.startswith(OURS.name) else "#9aa5ad"
            shapes += [
                text(LABELS - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.0f}" height="17" '
                f'fill="{colour}"/>',
                text(LABELS + length + 6, y, rounded(figures[name])),
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + ROW}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    background = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([opening, background, *shapes, "</svg>\n"])
