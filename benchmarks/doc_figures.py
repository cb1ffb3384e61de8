"""Plots the manual's figures from the result files."""

import numpy as np
from doc_tables import BASELINE_NAMES, MINATAR_REFERENCE_SCORES
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from result_reader import load_merged_rows, load_results

LIBRARY_NAMES = {"ours": "purejaxrl"} | BASELINE_NAMES


def plot_time_to_score():
    """Returns a figure of each library's time to reach the target score on each task."""
    hardware, rows = next(iter(load_results("time-to-score").items()))
    colors = {library: f"C{index}" for index, library in enumerate(LIBRARY_NAMES)}
    figure = Figure((8, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row_index, row in enumerate(rows.values()):
        for library, color in colors.items():
            if result := row.get(library):
                marker = "o" if result["reached"] else ">"
                axes.plot(result["seconds"], row_index, marker, color=color, markersize=8)
    tasks = (label.partition(" on ") for label in rows)
    axes.set_yticks(range(len(rows)), [f"{agent.upper()}, {env}" for agent, _, env in tasks])
    axes.set(xscale="log", xlabel="seconds to reach the score, without compiling", title=hardware)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors.values()]
    handles.append(Line2D([], [], color="gray", marker=">", linestyle=""))
    labels = [*LIBRARY_NAMES.values(), "not reached by then"]
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_minatar_curves():
    """Returns a figure of the agents' learning curves, with one panel for each MinAtar game."""
    rows, _ = load_merged_rows("minatar")
    figure = Figure((12, 2.8), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(MINATAR_REFERENCE_SCORES))
    for axes, game in zip(panels, MINATAR_REFERENCE_SCORES, strict=True):
        for index, agent in enumerate(("ppo", "pqn", "dqn", "c51")):
            if row := rows.get(f"{agent} on {game}-MinAtar"):
                returns = np.array(row["training_return"])
                steps = np.linspace(0, row["env_steps"] / 1e6, len(returns) + 1)[1:]
                is_valid = ~np.isnan(returns)  # NaN means that no episode ended in the interval
                axes.plot(
                    steps[is_valid], returns[is_valid], color=f"C{index}", label=agent.upper()
                )
        axes.set(title=game, xlabel="million steps", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("training return")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
