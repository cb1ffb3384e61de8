"""A figure of a prisoner's dilemma agent: its training metrics, and games of its policy."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from purejaxrl.envs import Env, TimeStep, View, make
from purejaxrl.envs.tasks.opponents import get_unwrapped_game
from purejaxrl.envs.tasks.prisoners_dilemma import OUTCOMES, PrisonersDilemma
from purejaxrl.envs.wrappers.base import Wrapper
from purejaxrl.evaluation import rollout
from purejaxrl.plots.charts import escape_math_text, make_figure, style_axes
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import EnvState, PRNGKey

GAME_COUNT = 512  # Against one opponent, the standard error of a probability is at most 0.022.
LOSS_METRICS = ("policy_loss", "value_loss", "loss")
COOPERATE_COLOR, DEFECT_COLOR = "#9ecae1", "#d95f0e"
_OUTCOME_COLORS = (COOPERATE_COLOR, "#807dba", "#fec44f", DEFECT_COLOR)
# The label of each move in the environment's `info`. Each true move precedes its observed one.
_MOVE_LABELS = {
    "move": "learner, true",
    "seen_move": "learner, seen",
    "opponent_move": "opponent, true",
    "seen_opponent_move": "opponent, seen",
}
_MAX_OUTLINED_ROUNDS = 120
# The minimum sample size of a probability. Few games of a random length reach the late rounds.
_MIN_GAMES_PER_ROUND = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _InfoAsObservationWrapper(Wrapper):
    """Returns `info` as the final observation, which `rollout` records and no policy acts on."""

    def step(self, key: PRNGKey, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        state, time_step = self.env.step(key, state, action)
        return state, time_step.replace(final_view=View(time_step.info))


@jax.jit  # Compilation eliminates the unused arrays of the rollout, which would take gigabytes.
def _sample_games(policy: Policy, env: Env) -> tuple[dict[str, Array], Array]:
    """Returns the `[T, GAME_COUNT]` entries of `info`, and the mask of the rounds played."""
    env = _InfoAsObservationWrapper(env)
    episodes = rollout(policy, env, jax.random.key(0), GAME_COUNT, sample=True)
    return episodes.next_observation, episodes.valid


def plot_dilemma(
    policy: Policy, env: Env, env_steps: np.ndarray, metrics: Mapping[str, np.ndarray], title: str
) -> Figure:
    """Plots one run's `[N]` `metrics` against `env_steps`, beside games sampled from `policy`."""
    pool_names = get_unwrapped_game(env, PrisonersDilemma).simulator.pool.names
    logging_env = make(env, log_info=[*_MOVE_LABELS, "opponent"])
    info, is_valid = jax.device_get(_sample_games(policy, logging_env))
    opponent_names = np.array(pool_names)[info["opponent"][0].astype(int)]

    figure = make_figure(12.0, 7.5)
    figure.suptitle(escape_math_text(title))
    grid = figure.add_gridspec(3, 3, height_ratios=(2, 2, 1))
    cooperation_axes, outcome_axes, opening_axes, payoff_axes, game_axes = (
        style_axes(figure.add_subplot(subplot_spec))
        for subplot_spec in (grid[1, :2], grid[0, 0], grid[0, 1], grid[0, 2], grid[2, :])
    )
    _draw_cooperation(cooperation_axes, info["move"] == 0, is_valid, opponent_names)
    # The example is the game at the 75th percentile of length, so that it is not a short one.
    game_index = np.argsort(is_valid.sum(axis=0), kind="stable")[GAME_COUNT * 3 // 4]
    moves = np.stack([info[name][is_valid[:, game_index], game_index] for name in _MOVE_LABELS])
    _draw_game(game_axes, moves, opponent_names[game_index])

    def get_info_metric(name: str) -> np.ndarray:
        return metrics.get(f"info/{name}", np.full(len(env_steps), np.nan))

    _draw_outcomes(outcome_axes, env_steps, np.stack([*map(get_info_metric, OUTCOMES)]))
    with np.errstate(invalid="ignore"):  # A log interval may contain no first round.
        opening_fraction = get_info_metric("opening_C") / get_info_metric("opening")
    _draw_metric(opening_axes, env_steps, opening_fraction)
    opening_axes.set(title="Opening move", ylabel="fraction of C", ylim=(-0.03, 1.03))
    _draw_metric(payoff_axes, env_steps, get_info_metric("payoff"))
    payoff_axes.set(title="Mean payoff per round")
    losses = {name: metrics[name] for name in LOSS_METRICS if name in metrics}
    loss_axes = _draw_losses(grid[1, 2], env_steps, losses)
    # The loss panels have a common x axis, so only the bottom one is labelled.
    for axes in (outcome_axes, opening_axes, payoff_axes, *loss_axes[-1:]):
        axes.set_xlim(0, env_steps[-1])
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("environment steps")
    return figure


def _draw_cooperation(
    axes: Axes, is_cooperation: np.ndarray, is_valid: np.ndarray, opponent_names: np.ndarray
) -> None:
    """Draws the probability of cooperation in each round, from `[T, GAME_COUNT]` masks."""
    rounds = np.arange(1, len(is_valid) + 1)
    for name in np.unique(opponent_names):
        is_included = is_valid & (opponent_names == name)[None]
        game_counts = is_included.sum(axis=1)
        denominators = np.where(game_counts < _MIN_GAMES_PER_ROUND, np.nan, game_counts)
        probabilities = (is_cooperation & is_included).sum(axis=1) / denominators
        axes.plot(rounds, probabilities, marker=".", markersize=4, label=escape_math_text(name))
    axes.set(title="Probability of cooperating, by opponent", xlabel="round", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend_above(axes, column_count=5)


def _draw_game(axes: Axes, moves: np.ndarray, opponent_name: str) -> None:
    """Draws one game. `moves` is `[4, rounds]`, with a row for each of `_MOVE_LABELS`."""
    round_count = moves.shape[1]
    is_outlined = round_count <= _MAX_OUTLINED_ROUNDS
    axes.pcolormesh(
        np.arange(round_count + 1) + 0.5,
        np.arange(len(moves) + 1) - 0.5,
        moves,
        cmap=ListedColormap([COOPERATE_COLOR, DEFECT_COLOR]),
        vmin=0,
        vmax=1,
        edgecolors="white" if is_outlined else "none",
        linewidth=0.5,
    )
    player_indices, flipped_rounds = np.nonzero(moves[::2] != moves[1::2])
    (noise_markers,) = axes.plot(
        flipped_rounds + 1, 2 * player_indices + 1, "kx", markersize=5 if is_outlined else 2
    )
    axes.set_yticks(range(len(moves)), _MOVE_LABELS.values())
    axes.set(title=escape_math_text(f"One game against {opponent_name}"), xlabel="round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    axes.grid(False)
    axes.legend(
        [Patch(color=COOPERATE_COLOR), Patch(color=DEFECT_COLOR), noise_markers],
        ["C", "D", "noise"],
        loc="lower right",
        bbox_to_anchor=(1, 0.97),
        ncols=3,
        fontsize="small",
        frameon=False,
    )


def _draw_outcomes(axes: Axes, env_steps: np.ndarray, fractions: np.ndarray) -> None:
    """Draws the `[4, N]` fractions of the rounds with each of `OUTCOMES`, as stacked areas."""
    is_logged = ~np.isnan(fractions).any(axis=0)
    axes.stackplot(
        env_steps[is_logged], fractions[:, is_logged], labels=OUTCOMES, colors=_OUTCOME_COLORS
    )
    axes.set(title="Outcomes, learner's move first", ylabel="fraction of rounds", ylim=(0, 1))
    _add_legend_above(axes, column_count=4)


def _add_legend_above(axes: Axes, column_count: int) -> None:
    """Adds a legend between the title and the axes, since the data may be anywhere within them."""
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(
        handles,
        labels,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=0,
        fontsize="small",
        ncols=column_count,
        frameon=False,
        handlelength=1,
    )
    axes.set_title(axes.get_title(), pad=6 + 14 * math.ceil(len(labels) / column_count))


def _draw_losses(
    subplot_spec: SubplotSpec, env_steps: np.ndarray, losses: Mapping[str, np.ndarray]
) -> list[Axes]:
    """Draws each loss on separate axes, since the losses differ by orders of magnitude."""
    if not losses:
        return []
    grid = subplot_spec.subgridspec(len(losses), 1)
    all_axes = list(grid.subplots(sharex=True, squeeze=False)[:, 0])
    for axes, (name, values) in zip(all_axes, losses.items(), strict=True):
        _draw_metric(style_axes(axes), env_steps, values)
        axes.set_ylabel(name.replace("_", "\n"))
    all_axes[0].set_title("Losses")
    return all_axes


def _draw_metric(axes: Axes, env_steps: np.ndarray, values: np.ndarray) -> None:
    is_logged = ~np.isnan(values)
    axes.plot(env_steps[is_logged], values[is_logged], marker="o" if is_logged.sum() == 1 else None)
    if not is_logged.any():
        axes.text(0.5, 0.5, "not logged", ha="center", color="gray", transform=axes.transAxes)
