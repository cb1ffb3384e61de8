"""Costs of every agent at its default size, and with each dimension scaled by ten.

This suite also measures the latency of evaluation, saving and loading.
"""

import functools
import statistics
import tempfile

import jax
from flop_count import count_flops_per_step
from timing import get_peak_memory_mib, measure_matmul_throughput, measure_wall_time

import purejaxrl as prl
from purejaxrl.agents import AGENTS
from purejaxrl.experiments.overrides import apply_overrides

ENV_NAMES = dict.fromkeys(["ddpg", "td3", "sac"], "Reacher-misc")
ENV_NAMES |= {"qlearning": "FrozenLake-misc", "alphazero": "othello-4x4"}
DEFAULT_ENV_NAME = "FourRooms-misc"
ROUND_SECONDS, ROUND_COUNT, KEY = 0.5, 3, jax.random.key(0)


def get_size_overrides(agent_name):
    """Returns the overrides of the default agent for each size, by the size's label."""
    agent = AGENTS[agent_name]()
    overrides = {"small": {}, "10x envs": {"num_envs": 10 * agent.num_envs}}
    if hasattr(agent, "torso"):
        wide_torso = {"torso.width": 1280} if agent.plays_games else {"torso.sizes": (640, 640)}
        overrides["10x width"] = wide_torso
    overrides["10x seeds"] = {"seeds": 10}
    if hasattr(agent, "learning_starts"):
        overrides["10x buffer"] = {"buffer_size": 10 * agent.buffer_size}
    return overrides


def get_fixed_overrides(agent_name):
    """Returns the overrides that apply to `agent_name` at every size.

    With them every timed iteration includes an update, and none includes an evaluation match.
    """
    overrides = {"learning_starts": 1} if hasattr(AGENTS[agent_name], "learning_starts") else {}
    return overrides | {
        "c51": {"v_min": 0, "v_max": 1},
        "alphazero": {"opponents": None},
    }.get(agent_name, {})


def measure_costs(train, min_steps, seed_count):
    """Returns the compile time, per-call overhead and marginal throughput of `train(env_steps)`."""

    def time_training(env_steps):
        return measure_wall_time(lambda: train(env_steps))[0]

    first_seconds = time_training(min_steps)
    base_seconds = min(time_training(min_steps) for _ in range(2))
    env_steps, extra_seconds = min_steps, 0
    while extra_seconds < ROUND_SECONDS / 2:
        growth_factor = min(10, max(2, round(ROUND_SECONDS / max(extra_seconds, 1e-3))))
        env_steps *= growth_factor if env_steps > min_steps else 2
        extra_seconds = time_training(env_steps) - base_seconds
    samples = [extra_seconds]
    if extra_seconds + base_seconds < 2:
        samples += [time_training(env_steps) - base_seconds for _ in range(ROUND_COUNT - 1)]
    throughput = (env_steps - min_steps) / statistics.median(samples)
    return {
        "compile_seconds": first_seconds - base_seconds,
        "fixed_seconds": max(0, base_seconds - min_steps / throughput),
        "per_second": seed_count * throughput,
    }


def measure_agent(agent_name, size_overrides):
    """Measures one agent through `prl.run` and `prl.train`."""
    env = prl.make(ENV_NAMES.get(agent_name, DEFAULT_ENV_NAME))
    overrides = get_fixed_overrides(agent_name) | size_overrides
    seed_count = overrides.pop("seeds", 1)
    agent, _ = apply_overrides(AGENTS[agent_name](), env, overrides)
    min_steps, options = agent.steps_per_iteration, {"eval_episodes": 0, "log_points": 1}

    def call_run(env_steps):
        prl.run(agent, env, env_steps, seeds=seed_count, progress=False, **options)

    def call_train(env_steps):
        train = functools.partial(prl.train, agent, env, env_steps=env_steps, log_points=1)
        jax.block_until_ready(
            jax.vmap(train)(jax.random.split(KEY, seed_count)) if seed_count > 1 else train(KEY)
        )

    row = {"run": measure_costs(call_run, min_steps, seed_count), "peak_mib": get_peak_memory_mib()}
    row["train"] = measure_costs(call_train, min_steps, seed_count)
    flops = count_flops_per_step(agent, env)
    return row | {"roofline_per_second": measure_matmul_throughput() / flops if flops else None}


def measure_latency(function):
    """Returns the seconds of the first call to `function`, and the minimum of three more calls."""
    first_seconds, _ = measure_wall_time(function)
    seconds = min(measure_wall_time(function)[0] for _ in range(3))
    return {"first_seconds": first_seconds, "seconds": seconds}


def measure_evaluation(episode_count):
    agent, env, _ = prl.preset("ppo", "Pendulum-v1")
    policy = prl.train(agent, env, KEY, agent.steps_per_iteration).policy
    return measure_latency(
        lambda: prl.evaluate(policy, env, KEY, episode_count).block_until_ready()
    )


def measure_storage(seed_count, buffer_size):
    """Measures saving and loading a DQN run whose replay buffer is full of random transitions.

    The time to save is the time that `directory=` adds to the run.
    """
    agent = prl.DQN(
        num_envs=100, num_steps=100, buffer_size=buffer_size, learning_starts=buffer_size
    )
    env = prl.make("Acrobot-v1")
    options = {"env_steps": buffer_size, "seeds": seed_count, "eval_episodes": 0, "progress": False}
    with tempfile.TemporaryDirectory() as parent_directory:
        directories = (f"{parent_directory}/{index}" for index in range(4))
        training_seconds = measure_latency(lambda: prl.run(agent, env, **options))["seconds"]
        latency = measure_latency(
            lambda: prl.run(agent, env, **options, directory=next(directories))
        )
        path = f"{parent_directory}/0"
        return {
            "save": {name: seconds - training_seconds for name, seconds in latency.items()},
            "load metrics": measure_latency(lambda: prl.load(path).metrics),
            "load a policy": measure_latency(lambda: prl.load(path).policy()),
            "load a state": measure_latency(lambda: jax.block_until_ready(prl.load(path).state())),
        }


ROWS = {
    f"{agent_class.__name__}, {size_label}": (measure_agent, agent_name, overrides)
    for agent_name, agent_class in AGENTS.items()
    for size_label, overrides in get_size_overrides(agent_name).items()
} | {
    "evaluating 128 episodes": (measure_evaluation, 128),
    "evaluating 1280 episodes": (measure_evaluation, 1280),
    "storing 100,000 steps": (measure_storage, 1, 100_000),
    "storing 10 seeds of 100,000": (measure_storage, 10, 100_000),
    "storing 1,000,000 steps": (measure_storage, 1, 1_000_000),
}
