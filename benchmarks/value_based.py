"""Throughput of DQN, C51 and PQN relative to rejax, and the cost of a large replay buffer."""

import jax
from flop_count import count_flops_per_step
from timing import call_in_subprocess, compare_throughput, measure_matmul_throughput
from workloads import RejaxConfig, build_paired_jobs

import purejaxrl as prl

CART_POLE, BREAKOUT = "CartPole-v1", "Breakout-MinAtar"
DQN_SETTINGS = {"num_envs": 10, "buffer_size": 50_000, "batch_size": 128, "learning_rate": 3e-4}
PQN_SETTINGS = {"num_envs": 32, "num_steps": 64, "num_epochs": 4, "num_minibatches": 16}
WARMUP_STEPS = 500  # short, so that nearly every timed iteration includes an update
DQN = prl.DQN(**DQN_SETTINGS, learning_starts=WARMUP_STEPS)
C51 = prl.C51(**DQN_SETTINGS, learning_starts=WARMUP_STEPS)
PQN = prl.PQN(**PQN_SETTINGS)


def build_rejax_config(agent):
    """Returns rejax's equivalent of `agent`. Uniform DQN substitutes for variants that it lacks."""
    if isinstance(agent, prl.PQN):
        return RejaxConfig("PQN", PQN_SETTINGS | {"max_grad_norm": agent.max_grad_norm})
    settings = {
        "fill_buffer": agent.learning_starts,
        "target_update_freq": agent.target_period * agent.num_envs,
        "polyak": 0.0,
        "max_grad_norm": agent.max_grad_norm,
        "agent_kwargs": {"activation": "relu"},
    }
    return RejaxConfig("DQN", DQN_SETTINGS | settings)


def measure_agent(agent, env_name, env_steps, seed_count, target_speedup):
    jobs = build_paired_jobs(agent, build_rejax_config(agent), env_name, env_steps, seed_count)
    row = compare_throughput(jobs)
    roofline = measure_matmul_throughput() / count_flops_per_step(agent, prl.make(env_name))
    return row | {"roofline_per_second": roofline, "target": target_speedup}


def build_full_buffer_job(buffer_size):
    """Returns a job that resumes DQN on Breakout with a full replay buffer, and the state."""
    agent, env, key = DQN.replace(buffer_size=buffer_size), prl.make(BREAKOUT), jax.random.key(0)
    warmup_agent = agent.replace(num_steps=100, learning_starts=buffer_size)
    state = prl.train(warmup_agent, env, key, buffer_size).state

    def run_job():
        return jax.block_until_ready(prl.train(agent, env, key, 40_000, state=state)).env_steps

    return run_job, state


def run_breakout(buffer_size):
    prl.run(DQN.replace(buffer_size=buffer_size), prl.make(BREAKOUT), 20_000, progress=False)


def measure_large_buffer():
    """Compares throughput and peak memory with buffers of 1,000,000 and 10,000 transitions."""
    peak_mib = {size: call_in_subprocess(run_breakout, size)[1] for size in (10_000, 1_000_000)}
    large_job, large_state = build_full_buffer_job(1_000_000)
    small_job, _ = build_full_buffer_job(10_000)
    buffer_bytes = sum(array.nbytes for array in jax.tree.leaves(large_state.replay))
    row = compare_throughput({"million": large_job, "ten_thousand": small_job})
    return row | {"buffer_gb": buffer_bytes / 1e9, "run_peak_mib": peak_mib, "target": 1 / 1.2}


_PRIORITIZED_DQN = DQN.replace(prioritized=True)
ROWS = {
    "DQN, 1 seed": (measure_agent, DQN, CART_POLE, 60_000, 1, 4),
    "DQN, 16 seeds": (measure_agent, DQN, CART_POLE, 10_000, 16, 4),
    "C51, 1 seed": (measure_agent, C51, CART_POLE, 60_000, 1, 2),
    "prioritised DQN, 1 seed": (measure_agent, _PRIORITIZED_DQN, CART_POLE, 60_000, 1, 3),
    "DQN on Breakout, 1 seed": (measure_agent, DQN, BREAKOUT, 30_000, 1, None),
    "PQN, 1 seed": (measure_agent, PQN, CART_POLE, 409_600, 1, 2),
    "PQN, 16 seeds": (measure_agent, PQN, CART_POLE, 51_200, 16, 2),
}
if jax.default_backend() == "cpu":  # this row starts subprocesses that use the device
    ROWS["Breakout, a million transitions"] = (measure_large_buffer,)
