"""Draws the benchmark's times: one panel of bars for each workload."""

from pathlib import Path

from timing import Figures


def draw(results: dict[str, dict[str, Figures]], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "thence", "font.size": 9})
    figure = Figure(figsize=(7, 1.5 * len(results)), layout="constrained")
    for index, (name, found) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(len(results), 1, index)
        tools = sorted(found, key=lambda tool: -found[tool].seconds)
        colours = ["#1f6feb" if tool.startswith("thence") else "#afb8c1" for tool in tools]
        bars = axes.barh(tools, [found[tool].seconds for tool in tools], color=colours)
        axes.bar_label(bars, fmt="%.2f s", padding=3)
        axes.set_title(name, loc="left", fontweight="bold")
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
