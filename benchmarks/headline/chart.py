"""Draws the speeds in the tables of docs/performance.md, so that the chart always matches them."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_ROW = re.compile(r"\| ([^|]+) \| ([^|]+) \| [\d.,]+ m?s \| [\d.,]+ m?s \| ([\d.]+)\N{MULTIPLICATION SIGN}")
_LEFT, _UNIT, _STEP, _WIDTH = 430, 100, 22, 850


def svg() -> str:
    parts, y = [], 10
    for section in (DOCS / "performance.md").read_text().split("\n## "):
        # The time to a first result is a latency, and its ratio would dwarf the other bars.
        if not (rows := [row for row in _ROW.findall(section) if "first result" not in row[0]]):
            continue
        y += _STEP
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(section.splitlines()[0])}</text>')
        for work, peer, ratio in rows:
            y += _STEP
            label, length = escape(f"{work} / {peer}".replace("`", "")), float(ratio) * _UNIT
            colour = "#2a7ab0" if float(ratio) >= 1 else "#9aa5ad"
            parts.append(f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{label}</text>')
            parts.append(f'<rect x="{_LEFT}" y="{y - 13}" width="{length:.0f}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + max(length, _UNIT) + 6:.0f}" y="{y}">{ratio}&#215;</text>')
    even, height = _LEFT + _UNIT, y + 2 * _STEP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"',
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<path d="M{even} 38V{y + 10}" stroke="black" stroke-dasharray="3"/>',
            f'<text x="{even}" y="{y + 26}" text-anchor="middle">the peer\'s speed</text>',
            "</svg>\n",
        ]
    )


def draw() -> None:
    (DOCS / "headline.svg").write_text(svg())
