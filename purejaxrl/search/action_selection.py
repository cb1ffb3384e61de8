"""Action selection rules for tree search: PUCT, UCT and Gumbel.

Axis letters: `R` counts nodes, and `A` actions.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl.type_aliases import PRNGKey, PyTree, Scalar

# Lower bounds for probabilities, because arithmetic on subnormal floats is many times slower.
_MIN_LOGIT = -36.0
_MIN_PROBABILITY = 1e-18


class NodeStatistics(struct.PyTreeNode):
    """The statistics of `R` search nodes. Each value is for the player to move at its node.

    Attributes:
        prior: `[R, A]` prior probabilities, which are positive exactly for the legal actions.
        visits: `[R, A]`, the visit count of each action.
        value_sum: `[R, A]`, the sum of the values of each action's visits.
        raw_value: `[R]`, the evaluator's value of each node.
    """

    prior: Array
    visits: Array
    value_sum: Array
    raw_value: Array

    @property
    def legal_actions(self) -> Array:
        """`bool[R, A]`, true where an action is legal."""
        return self.prior > 0

    @property
    def mean_value(self) -> Array:
        """`[R]`, the mean of `raw_value` and the values of all of the node's visits."""
        return (self.raw_value + self.value_sum.sum(axis=1)) / (1 + self.visits.sum(axis=1))

    def compute_q_values(self, unvisited_value: Array) -> Array:
        """Returns `[R, A]` mean values, with the `[R]` `unvisited_value` for unvisited actions."""
        return jnp.where(self.visits > 0, self.value_sum / self.visits, unvisited_value[:, None])


class PolicyOutput(NamedTuple):
    """The decision at `R` roots after the last simulation.

    Attributes:
        action: `[R]`, the best action.
        probabilities: `[R, A]`, the improved policy.
    """

    action: Array
    probabilities: Array


class ActionSelectionRule(struct.PyTreeNode):
    """The base class of the rules that score actions during a search.

    At each node, a simulation takes the legal action with the highest score. Below the root, a
    node's first visit takes the action with the highest prior, without calling the rule. A
    subclass must implement `compute_scores`, and may override the methods for the root.
    """

    def compute_scores(self, nodes: NodeStatistics) -> Array:
        """Scores the actions of nodes below the root.

        Args:
            nodes: The statistics of `R` nodes.

        Returns:
            `[R, A]` scores. Those of illegal actions are ignored.
        """
        raise NotImplementedError

    def init_root(self, root: NodeStatistics, key: PRNGKey | None) -> tuple[NodeStatistics, PyTree]:
        """Prepares the roots before the first simulation.

        Args:
            root: The statistics of `R` unvisited roots.
            key: The random key for exploration noise, or `None` for no noise.

        Returns:
            The roots with any noise in their priors, and the `root_data` argument of
            `compute_root_scores`.
        """
        return root, None

    def compute_root_scores(
        self, root: NodeStatistics, root_data: PyTree, simulation_index: Array, simulations: int
    ) -> Array:
        """Scores the actions of the roots. The default is `compute_scores`.

        Args:
            root: The statistics of `R` roots.
            root_data: The second result of `init_root`.
            simulation_index: `[]`, the index of the current simulation, from 0.
            simulations: The total number of simulations.

        Returns:
            `[R, A]` scores. Those of illegal actions are ignored.
        """
        return self.compute_scores(root)

    def compute_policy_output(self, root: NodeStatistics) -> PolicyOutput:
        """Computes the search's decision. The default is based on the visit counts.

        Args:
            root: The statistics of `R` roots after the last simulation.

        Returns:
            The `[R]` most visited actions, with ties broken by Q-value, and the `[R, A]`
            normalised visit counts.
        """
        scores = root.visits + root.compute_q_values(root.mean_value) / 4
        action = select_best_legal_action(root, scores)
        return PolicyOutput(action, root.visits / root.visits.sum(axis=1, keepdims=True))


class PUCT(ActionSelectionRule):
    """AlphaZero's rule, with the score `Q + c_puct * P * sqrt(N) / (1 + n)`.

    `P` is the action's prior and `n` its visit count. `N` is the node's visit count, including
    its evaluation. `Q` of an unvisited action is the node's mean value. See Silver et al. (2018),
    https://arxiv.org/abs/1712.01815.

    Attributes:
        c_puct: The weight of the exploration term.
        noise_alpha: The concentration of the Dirichlet noise at the root.
        noise_fraction: The weight of the noise in the root's prior.
    """

    c_puct: Scalar = 1.5
    noise_alpha: Scalar = 0.5
    noise_fraction: Scalar = 0.25

    def compute_scores(self, nodes: NodeStatistics) -> Array:
        """Returns the `[R, A]` PUCT scores."""
        weight = self.c_puct * jnp.sqrt(1 + nodes.visits.sum(axis=1, keepdims=True))
        return nodes.compute_q_values(nodes.mean_value) + weight * nodes.prior / (1 + nodes.visits)

    def init_root(self, root: NodeStatistics, key: PRNGKey | None) -> tuple[NodeStatistics, None]:
        """Mixes Dirichlet noise over the legal actions into the prior, if `key` is not `None`."""
        if key is None:
            return root, None
        noise = ops.dirichlet(key, self.noise_alpha, root.legal_actions)
        prior = (1 - self.noise_fraction) * root.prior + self.noise_fraction * noise
        prior = jnp.where(root.legal_actions, jnp.maximum(prior, _MIN_PROBABILITY), 0)
        return root.replace(prior=prior), None


class UCT(ActionSelectionRule):
    """The UCT rule: visit each action once, and then score `Q + exploration * sqrt(ln(N) / n)`.

    `n` is the action's visit count. `N` is the node's visit count, including its evaluation. See
    Kocsis and Szepesvari (2006), https://doi.org/10.1007/11871842_29.

    Attributes:
        exploration: The weight of the exploration term.
    """

    exploration: Scalar = math.sqrt(2)

    def compute_scores(self, nodes: NodeStatistics) -> Array:
        """Returns the `[R, A]` UCT scores. The prior only sets the order of the first visits."""
        log_visits = jnp.log1p(nodes.visits.sum(axis=1, keepdims=True))
        q_values = nodes.compute_q_values(nodes.mean_value)
        upper_bound = q_values + self.exploration * jnp.sqrt(log_visits / nodes.visits)
        return jnp.where(nodes.visits > 0, upper_bound, 100 * (1 + nodes.prior))


class GumbelRootData(NamedTuple):
    """The inputs of sequential halving that are constant during a search."""

    noisy_logits: Array  # [R, A], the log prior plus any Gumbel noise
    considered_count: Array  # [R], the number of actions in the first round


class Gumbel(ActionSelectionRule):
    """Gumbel AlphaZero's rule: sequential halving over root actions sampled without replacement.

    The improved policy is `softmax(logits + (c_visit + max visits) * c_scale * Q)`, with `Q`
    scaled to [0, 1]. See Danihelka et al. (2022), https://openreview.net/forum?id=bERaNdoegnO.

    Attributes:
        c_visit: The offset of the maximum visit count in the weight of `Q`.
        c_scale: The scale of the weight of `Q`.
        considered: The maximum number of root actions that sequential halving starts with.
        rescale: Whether to min-max normalise the Q-values of each node, as mctx does. Otherwise
            the range [-1, 1] is mapped to [0, 1].
    """

    c_visit: Scalar = 50.0
    c_scale: Scalar = 1.0
    considered: int = struct.field(pytree_node=False, default=16)
    rescale: bool = struct.field(pytree_node=False, default=False)

    def compute_scores(self, nodes: NodeStatistics) -> Array:
        """Returns the `[R, A]` improved policy minus each action's fraction of the visits."""
        visit_fraction = nodes.visits * (1 / (1 + nodes.visits.sum(axis=1, keepdims=True)))
        return reweight_prior(nodes.prior, self._compute_value_logits(nodes)) - visit_fraction

    def init_root(
        self, root: NodeStatistics, key: PRNGKey | None
    ) -> tuple[NodeStatistics, GumbelRootData]:
        """Returns the unchanged roots, and their logits with Gumbel noise unless `key` is None."""
        noise = 0.0 if key is None else jax.random.gumbel(key, root.visits.shape, jnp.float32)
        return root, GumbelRootData(
            noisy_logits=noise + jnp.log(root.prior),
            considered_count=jnp.minimum(root.legal_actions.sum(axis=1), self.considered),
        )

    def compute_root_scores(
        self,
        root: NodeStatistics,
        root_data: GumbelRootData,
        simulation_index: Array,
        simulations: int,
    ) -> Array:
        """Returns `[R, A]` scores; `-inf` for actions eliminated or already visited this round."""
        max_count = min(self.considered, root.visits.shape[1])
        schedules = np.array(
            [build_halving_schedule(count, simulations) for count in range(max_count + 1)],
            np.float32,
        )
        required_visits = jnp.asarray(schedules.T)[simulation_index][root_data.considered_count]
        # The candidates have equal visit counts, so the value of an unvisited action affects the
        # ranking only through rescaling.
        q_values = root.compute_q_values(root.raw_value)
        if self.rescale:
            value_logits = self._compute_value_logits(root)
        else:
            value_logits = self._compute_value_scale(root) / 2 * q_values
        is_candidate = root.visits == required_visits[:, None]
        return jnp.where(is_candidate, root_data.noisy_logits + value_logits, -jnp.inf)

    def compute_policy_output(self, root: NodeStatistics) -> PolicyOutput:
        """Returns the best of the most visited actions, without noise, and the improved policy."""
        value_logits = self._compute_value_logits(root)
        is_most_visited = root.visits == root.visits.max(axis=1, keepdims=True)
        scores = jnp.where(is_most_visited, jnp.log(root.prior) + value_logits, -jnp.inf)
        action = select_best_legal_action(root, scores)
        return PolicyOutput(action, reweight_prior(root.prior, value_logits))

    def _compute_value_logits(self, nodes: NodeStatistics) -> Array:
        """Returns the paper's `sigma(completed Q)`, shifted to a maximum legal value of 0."""
        visit_count = nodes.visits.sum(axis=1)
        q_values = nodes.compute_q_values(jnp.zeros_like(nodes.raw_value))
        visited_prior = jnp.where(nodes.visits > 0, nodes.prior, 0).sum(axis=1)
        weighted_q_sum = jnp.where(nodes.visits > 0, nodes.prior * q_values, 0).sum(axis=1)
        visited_value = weighted_q_sum / jnp.maximum(visited_prior, _MIN_PROBABILITY)
        mixed_value = ((nodes.raw_value + visit_count * visited_value) / (1 + visit_count))[:, None]
        completed_q = jnp.where(nodes.visits > 0, q_values, mixed_value)
        max_q = ops.masked_max(completed_q, nodes.legal_actions)
        q_range: Scalar = 2.0  # values are in [-1, 1] here, and in [0, 1] in the paper
        if self.rescale:
            q_range = jnp.maximum(max_q, mixed_value) - completed_q.min(axis=1, keepdims=True)
        return self._compute_value_scale(nodes) / jnp.maximum(q_range, 1e-6) * (completed_q - max_q)

    def _compute_value_scale(self, nodes: NodeStatistics) -> Array:
        """Returns the `[R, 1]` weight of the Q-values relative to the logits."""
        return self.c_scale * (self.c_visit + nodes.visits.max(axis=1, keepdims=True))


def reweight_prior(prior: Array, logits: Array) -> Array:
    """Returns `[R, A]` probabilities proportional to `prior * exp(logits)`, for `logits <= 0`."""
    weights = prior * jnp.exp(jnp.where(logits > _MIN_LOGIT, jnp.minimum(logits, 0), _MIN_LOGIT))
    return weights * (1 / weights.sum(axis=1, keepdims=True))


def build_halving_schedule(action_count: int, simulations: int) -> list[int]:
    """Returns, for each simulation, the visit count that its root action must have beforehand."""
    if action_count < 2:
        return list(range(simulations))
    schedule: list[int] = []
    round_count, visit_count = math.ceil(math.log2(action_count)), 0
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (round_count * action_count))):
            schedule += [visit_count] * action_count
            visit_count += 1
        action_count = max(2, action_count // 2)
    return schedule[:simulations]


def select_best_legal_action(nodes: NodeStatistics, scores: Array) -> Array:
    """Returns each node's first legal action of maximum score. It is legal even for NaN scores."""
    return ops.masked_argmax(scores, nodes.legal_actions)
