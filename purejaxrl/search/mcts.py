"""Monte Carlo tree search in `B` games at once. `A` counts actions.

A node's selected action changes only when a simulation passes through the node. It is therefore
computed and cached during the backup, and the selection phase only follows pointers. The backup
concatenates the paths of all games, so the cost of a simulation is proportional to the mean
depth and not the maximum depth, and is independent of the size of the trees.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypedDict

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.games import Game
from purejaxrl.search.action_selection import (
    ActionSelectionRule,
    NodeStatistics,
    reweight_prior,
    select_best_legal_action,
)
from purejaxrl.type_aliases import EnvState, PRNGKey

# Maps `[B]` states and a node number to `[B, A]` logits and `[B]` values for the player to move.
type Evaluator = Callable[[EnvState, Array], tuple[Array, Array]]

MAX_SIMULATIONS = 30_000  # visit counts and node numbers are int16
MIN_BACKUP_CHUNK_SIZE = 16


class _IndexingOptions(TypedDict):
    mode: str
    wrap_negative_indices: bool


# Without these options, XLA copies rows one element at a time.
_IN_BOUNDS = _IndexingOptions(mode="promise_in_bounds", wrap_negative_indices=False)


class SearchResult(struct.PyTreeNode):
    """The result of searching `B` states. Values are for the player to move, from -1 to 1.

    Attributes:
        action: `[B]`, the best action.
        probabilities: `[B, A]`, the improved policy.
        value: `[B]`, the mean of the visited actions' Q-values, weighted by `probabilities`.
        visits: `[B, A]`, the visit count of each action at the root.
        q_values: `[B, A]`, the mean value of each action's visits, or NaN if it has none.
    """

    action: Array
    probabilities: Array
    value: Array
    visits: Array
    q_values: Array


class BatchedSearchTree(struct.PyTreeNode):
    """The `M` nodes of `B` search trees, in flat arrays.

    In each tree, the root has node number 0, and the `n`th simulation adds node number `n`. Node
    number `n` of game `b` is stored at node index `n * B + b`.

    Attributes:
        nodes: `[M]` statistics, with int16 visit counts.
        states: `[M]` game states.
        player_sign: `[M]`, 1 where player 0 is to move, and -1 where player 1 is.
        child_number: `int16[M, A]`, the node number that each action leads to, or 0 for none.
        selected_action: `[M]`, the action that the next visit takes.
        selected_child: `[M]`, the node index that `selected_action` leads to, or 0 for none.
        batch_size: The number of trees, `B`.
    """

    nodes: NodeStatistics
    states: EnvState
    player_sign: Array
    child_number: Array
    selected_action: Array
    selected_child: Array
    batch_size: int = struct.field(pytree_node=False)

    def get_root_statistics(self) -> NodeStatistics:
        """Returns the statistics of the `B` roots as float32."""
        return jax.tree.map(lambda array: array[: self.batch_size].astype(jnp.float32), self.nodes)

    def get_statistics(self, node_index: Array) -> NodeStatistics:
        """Returns the statistics of the nodes at `node_index` as float32."""
        return jax.tree.map(
            lambda array: _gather(array, node_index).astype(jnp.float32), self.nodes
        )

    def add_visit(
        self, node_index: Array, leaf_value: Array, is_valid: Array | bool = True
    ) -> Self:
        """Adds a visit with player 0's `leaf_value` to each valid node's selected action."""
        edge = node_index, _gather(self.selected_action, node_index)
        value = jnp.where(is_valid, leaf_value * _gather(self.player_sign, node_index), 0)
        visits = self.nodes.visits.at[edge].add(jnp.int16(is_valid), **_IN_BOUNDS)
        value_sum = self.nodes.value_sum.at[edge].add(value, **_IN_BOUNDS)
        return self.replace(nodes=self.nodes.replace(visits=visits, value_sum=value_sum))

    def set_selected_action(self, node_index: Array, action: Array) -> Self:
        """Sets `selected_action` and `selected_child` of the nodes at `node_index`."""
        child_number = _gather(self.child_number, (node_index, action)).astype(jnp.int32)
        child_index = jnp.where(
            child_number > 0, child_number * self.batch_size + node_index % self.batch_size, 0
        )
        return self.replace(
            selected_action=self.selected_action.at[node_index].set(action, **_IN_BOUNDS),
            selected_child=self.selected_child.at[node_index].set(child_index, **_IN_BOUNDS),
        )


class _Selection(NamedTuple):
    """The state of the selection phase, which descends all `B` trees one level at a time."""

    level: Array  # [], the next row of `paths` to write
    paths: Array  # [max depth + 1, B], the node indices below each root
    depth: Array  # [B], the number of valid entries in each column of `paths`
    node_index: Array  # [B], the deepest node reached
    child_index: Array  # [B], that node's selected child, or 0 for none


def search(
    game: Game,
    states: EnvState,
    evaluate: Evaluator,
    rule: ActionSelectionRule,
    simulations: int,
    key: PRNGKey | None = None,
) -> SearchResult:
    """Runs Monte Carlo tree search from each of `B` states, with a new tree for each.

    No illegal action is taken at any depth, and a terminal state is valued by the game's result.
    The function is pure, so it can be used under `jax.jit` and `jax.vmap`. See Silver et al.
    (2018), https://arxiv.org/abs/1712.01815.

    Args:
        game: The game.
        states: `[B]` game states, the roots.
        evaluate: A function from `[B]` states and a scalar node number to `[B, A]` logits and
            `[B]` values for the player to move, from -1 to 1. The node number is 0 for the roots
            and `n` in the `n`th simulation. Logits of illegal actions are ignored.
        rule: The action selection rule, such as `Gumbel()`, `PUCT()` or `UCT()`.
        simulations: The static number of simulations, at most `MAX_SIMULATIONS`. With 0, the
            result holds the evaluator's policy and value.
        key: The random key for exploration noise at the roots, or `None` for no noise.

    Returns:
        The best action, the improved policy and the root statistics of each state.
    """
    root_tree = _create_leaves(game, states, evaluate, node_number=jnp.int32(0))
    root, root_data = rule.init_root(root_tree.nodes, key)
    batch_size = root_tree.batch_size
    root_index = jnp.arange(batch_size, dtype=jnp.int32)
    if not simulations:
        q_values = root.value_sum / root.visits  # all NaN
        return SearchResult(
            root_tree.selected_action, root.prior, root.raw_value, root.visits, q_values
        )

    def simulate(
        simulation_index: Array, carry: tuple[BatchedSearchTree, Array]
    ) -> tuple[BatchedSearchTree, Array]:
        tree, paths = carry
        root = tree.get_root_statistics()
        scores = rule.compute_root_scores(root, root_data, simulation_index, simulations)
        tree = tree.set_selected_action(root_index, select_best_legal_action(root, scores))
        selection = _select_leaves(tree, paths)
        tree, leaf_value = _expand(game, tree, selection.node_index, evaluate, simulation_index + 1)
        tree = tree.add_visit(root_index, leaf_value)
        return _back_up(tree, rule, selection, leaf_value), selection.paths

    def allocate_nodes(array: Array) -> Array:
        return jnp.pad(array, [(0, simulations * batch_size)] + [(0, 0)] * (array.ndim - 1))

    root_tree = root_tree.replace(nodes=root.replace(visits=root.visits.astype(jnp.int16)))
    tree = jax.tree.map(allocate_nodes, root_tree)
    paths = jnp.zeros((min(simulations, game.max_plies) + 1, batch_size), jnp.int32)
    tree, _ = jax.lax.fori_loop(0, simulations, simulate, (tree, paths))

    root = tree.get_root_statistics()
    action, probabilities = rule.compute_policy_output(root)
    weights = jnp.where(root.visits > 0, probabilities + 1e-12, 0)
    value = (weights * root.compute_q_values(root.raw_value)).sum(axis=1) / weights.sum(axis=1)
    return SearchResult(action, probabilities, value, root.visits, root.value_sum / root.visits)


def _create_leaves(
    game: Game, states: EnvState, evaluate: Evaluator, node_number: Array
) -> BatchedSearchTree:
    """Evaluates `[B]` states, and returns them as `B` trees of one unvisited node each."""
    legal = jax.vmap(game.legal_actions)(states)
    logits, value = evaluate(states, node_number)
    logits = logits.astype(jnp.float32)
    prior = reweight_prior(legal.astype(jnp.float32), logits - ops.masked_max(logits, legal))
    zeros = jnp.zeros_like(prior)
    nodes = NodeStatistics(prior, zeros, zeros, raw_value=value.astype(jnp.float32))
    action = ops.masked_argmax(logits, legal)
    return BatchedSearchTree(
        nodes=nodes,
        states=states,
        child_number=jnp.zeros(legal.shape, jnp.int16),
        player_sign=jax.vmap(game.side)(states),
        selected_action=action,
        selected_child=jnp.zeros_like(action),
        batch_size=len(action),
    )


def _select_leaves(tree: BatchedSearchTree, paths: Array) -> _Selection:
    """Follows `selected_child` from each root to a node that has none, overwriting `paths`."""

    def has_child(selection: _Selection) -> Array:
        return max_over_vmap_axis(selection.child_index.max()) > 0

    def descend_level(selection: _Selection) -> _Selection:
        level, paths, depth, node_index, child_index = selection
        node_index = jnp.where(child_index > 0, child_index, node_index)
        return _Selection(
            paths=jax.lax.dynamic_update_index_in_dim(paths, child_index, level, 0),
            level=level + 1,
            depth=depth + (child_index > 0),
            node_index=node_index,
            child_index=_gather(tree.selected_child, node_index),
        )

    root_index = jnp.arange(tree.batch_size, dtype=jnp.int32)
    initial = _Selection(
        level=jnp.int32(0),
        paths=paths,
        depth=jnp.zeros_like(root_index),
        node_index=root_index,
        child_index=tree.selected_child[: tree.batch_size],
    )
    return jax.lax.while_loop(has_child, descend_level, initial)


def _expand(
    game: Game,
    tree: BatchedSearchTree,
    parent_index: Array,
    evaluate: Evaluator,
    node_number: Array,
) -> tuple[BatchedSearchTree, Array]:
    """Adds each parent's selected child. Returns the tree and the `[B]` values for player 0."""
    action = _gather(tree.selected_action, parent_index)
    parent_states = jax.tree.map(functools.partial(_gather, index=parent_index), tree.states)
    states = jax.vmap(game.step)(parent_states, action)
    leaves = _create_leaves(game, states, evaluate, node_number)
    ended = jax.vmap(game.ended)(states)
    start_index = node_number * tree.batch_size

    def write_rows(array: Array, rows: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, start_index, 0)

    # A terminal node is never linked to its parent, so every visit expands it again and receives
    # the exact result.
    child_number = jnp.where(ended, 0, node_number).astype(jnp.int16)
    tree = tree.replace(
        nodes=tree.nodes.replace(
            prior=write_rows(tree.nodes.prior, leaves.nodes.prior),
            raw_value=write_rows(tree.nodes.raw_value, leaves.nodes.raw_value),
        ),
        states=jax.tree.map(write_rows, tree.states, states),
        player_sign=write_rows(tree.player_sign, leaves.player_sign),
        selected_action=write_rows(tree.selected_action, leaves.selected_action),
        child_number=tree.child_number.at[parent_index, action].set(child_number, **_IN_BOUNDS),
    )
    result = jax.vmap(game.result)(states).astype(jnp.float32)
    return tree, jnp.where(ended, result, leaves.player_sign * leaves.nodes.raw_value)


def _back_up(
    tree: BatchedSearchTree, rule: ActionSelectionRule, selection: _Selection, leaf_value: Array
) -> BatchedSearchTree:
    """Adds a visit to every node on the selected paths, and recomputes their selected actions.

    The paths are concatenated into one sequence, which is processed in chunks of a fixed size.
    """
    path_ends = jnp.cumsum(selection.depth)
    chunk_size = max(tree.batch_size, MIN_BACKUP_CHUNK_SIZE)
    # "compare_all" is a single kernel, but its cost is quadratic in `chunk_size`.
    method = "compare_all" if chunk_size <= 512 else "scan_unrolled"

    def back_up_chunk(chunk_index: Array, tree: BatchedSearchTree) -> BatchedSearchTree:
        offset = chunk_index * chunk_size + jnp.arange(chunk_size, dtype=jnp.int32)
        is_valid = offset < path_ends[-1]
        game_index = jnp.searchsorted(path_ends, offset, side="right", method=method) * is_valid
        level = (_gather(path_ends, game_index) - 1 - offset) * is_valid
        # Padding entries refer to a root, whose selected action the next simulation overwrites.
        node_index = _gather(selection.paths, (level, game_index)) * is_valid
        tree = tree.add_visit(node_index, _gather(leaf_value, game_index), is_valid)
        nodes = tree.get_statistics(node_index)
        action = select_best_legal_action(nodes, rule.compute_scores(nodes))
        return tree.set_selected_action(node_index, action)

    chunk_count = max_over_vmap_axis((path_ends[-1] + chunk_size - 1) // chunk_size)
    return jax.lax.fori_loop(0, chunk_count, back_up_chunk, tree)


def _gather(array: Array, index: Array | tuple[Array, ...]) -> Array:
    """Returns `array[index]` for an index that is known to be in bounds."""
    return array.at[index].get(**_IN_BOUNDS)
