"""Draws a bar chart of tinkerd's speed relative to each baseline."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(ratios: Mapping[str, float], path: Path) -> None:
    figure = Figure(figsize=(7.5, 1 + 0.35 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2a6fb0"), fmt="%.2fx", padding=4)
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tinkerd's speed over that of the peer's best variant")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
