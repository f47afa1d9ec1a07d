"""Results as Markdown tables and as charts."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

# Pairs of a marker's name in the docs and its table or figure.
type Results = Iterator[tuple[str, Any]]

_COLORS = ("#56b4e9", "#555555", "#d55e00")


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def format_ratio(ratio: float) -> str:
    """Losses are bold."""
    text = f"{ratio:.2f}×" if ratio < 1 else f"{ratio:.1f}×" if ratio < 20 else f"{ratio:,.0f}×"
    return f"**{text}**" if ratio < 0.995 else text


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A float is a ratio."""
    cells = [[format_ratio(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *cells])


def append_means(rows: list[list[Any]]) -> list[list[Any]]:
    """Add a row with the geometric mean of each column of ratios."""
    columns = [[cell for cell in column if isinstance(cell, float)] for column in list(zip(*rows, strict=True))[1:]]
    return [*rows, ["*geometric mean*", *(statistics.geometric_mean(each) if each else "" for each in columns)]]


def summarize_ratios(ratios: Sequence[float]) -> list[float]:
    """Return the geometric mean and the minimum."""
    return [statistics.geometric_mean(ratios), min(ratios)]


def draw_ratios(names: list[str], groups: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure((7.5, 1.3 + 0.42 * len(names)), layout="constrained")
    ax, height = figure.subplots(), 0.8 / len(groups)
    for offset, ((label, ratios), color) in enumerate(zip(groups.items(), _COLORS, strict=True)):
        bars = ax.barh([row + offset * height for row in range(len(names))], ratios, height, label=label, color=color)
        ax.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks([row + 0.4 - height / 2 for row in range(len(names))], names)
    ax.set(xlabel="times as fast as the fastest peer, on one thread", ylim=(len(names) - 0.1, -0.4))
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False)
    return figure
