"""Throughput of Othello relative to pgx, and of tree search relative to mctx."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
from timing import compare_throughput, measure_matmul_throughput

import purejaxrl as prl
from purejaxrl._jax.compilation import jit_with_cpu_options
from purejaxrl.networks import PolicyValue
from purejaxrl.search import PUCT, Gumbel, search

GAME_COUNT, KEY = 256, jax.random.key(0)
OTHELLO, PGX_OTHELLO = prl.make("othello", show_moves=False), pgx.make("othello")
NETWORK = PolicyValue(prl.MLP((128, 128), "relu"), 65)
FLOPS_PER_SIMULATION = 2 * 128 * (128 + 128 + 66)
# "Gumbel" is purejaxrl's default and "Gumbel, rescaled" is mctx's. Both libraries implement both.
SELECTION_RULES = {
    "Gumbel": Gumbel(),
    "Gumbel, rescaled": Gumbel(c_scale=0.1, rescale=True),
    "PUCT": PUCT(),
}


class SearchInputs(NamedTuple):
    states: object
    pgx_states: object
    params: dict


def sample_random_games():
    """Returns `[60, GAME_COUNT]` legal actions, for both libraries to replay."""
    return jnp.maximum(prl.arena("random", "random", OTHELLO, games=GAME_COUNT).moves.T[:60], 0)


def init_states():
    """Returns the initial states of `GAME_COUNT` games in purejaxrl and in pgx."""
    pgx_states = jax.vmap(PGX_OTHELLO.init)(jax.random.split(KEY, GAME_COUNT))
    return OTHELLO.starts(GAME_COUNT), pgx_states


def step_othello(states, actions):
    states = jax.vmap(OTHELLO.step)(states, actions)
    return states, jax.vmap(OTHELLO.legal_actions)(states), jax.vmap(OTHELLO.observe)(states)


def step_pgx_othello(states, actions):
    states = jax.vmap(PGX_OTHELLO.step)(states, actions)
    return states, states.legal_action_mask, states.observation


def replay_games(step, initial_states, actions):
    """Returns the states, action masks and observations after `actions`.

    All three are in the loop's carry, so that each is computed at every ply.
    """

    def play_ply(carry, ply_actions):
        states, _, _ = carry
        return step(states, ply_actions), None

    return jax.lax.scan(play_ply, step(initial_states, actions[0]), actions[1:])[0]


def build_repeated_job(function, steps_per_call, call_count, *args):
    """Returns a job that calls `function(*args)` `call_count` times."""

    def run_job():
        for _ in range(call_count):
            jax.block_until_ready(function(*args))
        return steps_per_call * call_count

    return run_job


def measure_move_generation():
    actions, (states, pgx_states) = sample_random_games(), init_states()
    replay = jit_with_cpu_options(functools.partial(replay_games, step_othello))
    replay_pgx = jax.jit(functools.partial(replay_games, step_pgx_othello))
    jobs = {
        "ours": build_repeated_job(replay, actions.size, 400, states, actions),
        "pgx": build_repeated_job(replay_pgx, actions.size, 30, pgx_states, actions),
    }
    return compare_throughput(jobs) | {"target": 10}


@functools.cache
def build_search_inputs():
    """Returns both libraries' states after 20 plies, and the network's parameters."""
    params = NETWORK.init(KEY, jnp.zeros((1, 8, 8, 2)))
    params["params"]["head"]["kernel"] *= 10  # gives the output variance of a trained network
    actions, (states, pgx_states) = sample_random_games()[:20], init_states()
    states, _, _ = replay_games(step_othello, states, actions)
    pgx_states, _, _ = replay_games(step_pgx_othello, pgx_states, actions)
    return SearchInputs(states, pgx_states, params)


def build_search_job(rule_name, simulation_count):
    def run_search(params, states):
        def evaluate_states(states, _):
            outputs = NETWORK.apply(params, jax.vmap(OTHELLO.observe)(states))
            return outputs.action_outputs, outputs.value

        rule = SELECTION_RULES[rule_name]
        return search(OTHELLO, states, evaluate_states, rule, simulation_count, KEY).probabilities

    inputs = build_search_inputs()
    return build_repeated_job(
        jit_with_cpu_options(run_search),
        GAME_COUNT * simulation_count,
        max(1, 1024 // simulation_count),
        inputs.params,
        inputs.states,
    )


def build_mctx_job(rule_name, simulation_count):
    """Returns a job for mctx's Gumbel search, which is the baseline for PUCT too."""
    qtransform = mctx.qtransform_completed_by_mix_value
    if rule_name != "Gumbel, rescaled":
        qtransform = functools.partial(qtransform, value_scale=0.5, rescale_values=False)

    def evaluate_states(params, states):
        logits, value, _ = NETWORK.apply(params, states.observation)
        return jnp.where(states.legal_action_mask, logits, -1e9), value * ~states.terminated

    def expand_nodes(params, key, actions, parent_states):
        states = jax.vmap(PGX_OTHELLO.step)(parent_states, actions)
        logits, value = evaluate_states(params, states)
        reward = states.rewards[np.arange(GAME_COUNT), parent_states.current_player]
        outputs = {"reward": reward, "discount": states.terminated - 1.0, "value": value}
        return mctx.RecurrentFnOutput(prior_logits=logits, **outputs), states

    def run_search(params, states):
        logits, value = evaluate_states(params, states)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=states)
        arguments = params, KEY, root, expand_nodes, simulation_count, ~states.legal_action_mask
        return mctx.gumbel_muzero_policy(*arguments, qtransform=qtransform).action_weights

    inputs = build_search_inputs()
    return build_repeated_job(
        jax.jit(run_search),
        GAME_COUNT * simulation_count,
        max(1, 128 // simulation_count),
        inputs.params,
        inputs.pgx_states,
    )


def measure_search(rule_name, simulation_count, target_speedup):
    jobs = {
        "ours": build_search_job(rule_name, simulation_count),
        "mctx": build_mctx_job(rule_name, simulation_count),
    }
    return compare_throughput(jobs) | {
        "roofline_per_second": measure_matmul_throughput() / FLOPS_PER_SIMULATION,
        "target": target_speedup,
    }


def measure_search_scaling(rule_name):
    """Compares the simulations per second of searches with 512 and with 32 simulations."""
    jobs = {f"at_{count}": build_search_job(rule_name, count) for count in (512, 32)}
    return compare_throughput(jobs) | {"target": 0.5}


ROWS = {"Othello's moves": (measure_move_generation,)}
for name in SELECTION_RULES:
    ROWS[f"{name}, 32 simulations"] = measure_search, name, 32, 6
    ROWS[f"{name}, 128 simulations"] = measure_search, name, 128, 30
    ROWS[f"{name}, 512 against 32"] = measure_search_scaling, name
