"""Histograms of the return distribution of each action, at each step of an episode."""

from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from purejaxrl.envs import Discrete
from purejaxrl.evaluation import Episodes
from purejaxrl.plots.episode_renderers import StepRenderer
from purejaxrl.type_aliases import Observation

SELECTED_COLOR, LEGAL_COLOR, ILLEGAL_COLOR = "tab:orange", "tab:blue", "lightgray"
_MAX_BAR_HEIGHT = 0.85  # as a fraction of the row height


@runtime_checkable
class DistributionalPolicy(Protocol):
    """A policy with a categorical return distribution for each of its `A` actions."""

    @property
    def action_space(self) -> Discrete:
        """The space of the `A` actions."""

    def return_distribution(self, observation: Observation) -> tuple[Array, Array]:
        """Returns the `[N]` support and the `[A, N]` probabilities for one observation."""


def make_histogram_renderer(
    axes: Axes, policy: DistributionalPolicy, steps: Episodes
) -> StepRenderer:
    """Returns a renderer of one histogram per action. `steps` is one episode, as `[T, ...]`."""
    supports, probabilities = jax.device_get(
        jax.vmap(policy.return_distribution)(steps.observation)
    )
    support, action_indices = supports[0], np.arange(probabilities.shape[1])
    mask = steps.legal_actions
    legal_masks = np.ones(probabilities.shape[:2], bool) if mask is None else np.asarray(mask)
    half_bin_width = (support[1] - support[0]) / 2
    edges = np.append(support - half_bin_width, support[-1] + half_bin_width)

    # The histogram of the action with index i has its baseline at y = -i.
    axes.set(xlabel="discounted return", xlim=edges[[0, -1]], ylim=(-action_indices[-1] - 0.1, 1))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize="small", left=False)
    histograms = [
        axes.stairs(np.zeros_like(support) - index, edges, baseline=-index, fill=True)
        for index in action_indices
    ]
    axes.hlines(-action_indices, *edges[[0, -1]], color="gray", linewidth=0.5)
    (mean_markers,) = axes.plot([], [], "k^", markersize=4)

    def render_step(step_index: int) -> None:
        step_probabilities, is_legal = probabilities[step_index], legal_masks[step_index]
        means = step_probabilities @ support
        # All rows have one scale, so that they are comparable. The distribution of an illegal
        # action is untrained, so it is excluded from the scale and clipped.
        max_probability = step_probabilities[is_legal].max()
        heights = _MAX_BAR_HEIGHT * np.minimum(step_probabilities / max_probability, 1)
        actions = action_indices + int(policy.action_space.start)
        labels = [
            f"{actions[index]}: " + (f"mean {means[index]:.3g}" if is_legal[index] else "illegal")
            for index in action_indices
        ]
        axes.set_yticks(_MAX_BAR_HEIGHT / 2 - action_indices, labels)
        rows = zip(histograms, axes.get_yticklabels(), strict=True)
        for index, (histogram, label) in enumerate(rows):
            is_selected = actions[index] == steps.action[step_index]
            if is_selected:
                bar_color, label_color = SELECTED_COLOR, SELECTED_COLOR
            elif is_legal[index]:
                bar_color, label_color = LEGAL_COLOR, "black"
            else:
                bar_color, label_color = ILLEGAL_COLOR, "gray"
            histogram.set_data(heights[index] - index)
            histogram.set_color(bar_color)
            label.set_color(label_color)
            label.set_fontweight("bold" if is_selected else "normal")
        mean_markers.set_data(means[is_legal], -action_indices[is_legal] - 0.04)
        axes.set_title(f"action {steps.action[step_index]} chosen")

    return render_step
