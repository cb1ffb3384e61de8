"""Scores of the presets on seeds 0 to 7, of recurrent ablations, and of default hyperparameters.

Tuning used seeds 100 and above. One row needs the `brax` extra. The presets for MinAtar and
AlphaZero are in the `minatar` and `strength` suites.
"""

import jax
from gymnax.environments.classic_control.cartpole import CartPole
from timing import measure_cpu_time

import purejaxrl as prl
from purejaxrl.agents import AGENTS
from purejaxrl.policies.uniform_random import RandomPolicy
from purejaxrl.presets import PRESETS

SEED_COUNT = 8


class CartPoleWithoutVelocities(CartPole):
    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state)[::2]


class ConstantPolicy(prl.Policy):
    action: int

    def act(self, observation, *, memory=None, key=None, legal_actions=None):
        return self.action, memory


def build_feedforward_preset(agent_name):
    """Returns the MemoryChain preset of `agent_name` without its recurrent layer."""
    agent, env, env_steps = prl.preset(agent_name, "MemoryChain-bsuite")
    return agent.replace(memory=None), env, env_steps


def build_partially_observable_preset():
    """Returns recurrent PPO on CartPole with the velocities removed from the observation."""
    return prl.preset("ppo", "MemoryChain-bsuite").agent, prl.make(CartPoleWithoutVelocities()), 5e5


def build_opponent_pool_preset():
    """Returns A3C's prisoner's dilemma preset, against a pool of two opponents."""
    agent, env, env_steps = prl.preset("a3c", "PrisonersDilemma-v0")
    return agent, prl.make(env, opponents=["tit-for-tat", "pavlov"]), env_steps


def compute_reference_scores(run, env):
    """Returns the best-response and constant-policy scores if `env` is a repeated game."""
    key = jax.random.key(0)
    if env.name == "PrisonersDilemma-v0":
        spaces = env.observation_space, env.action_space
        policies = [ConstantPolicy(*spaces, action) for action in (0, 1)]  # cooperate, defect
        returns = [float(prl.evaluate(policy, env, key, 20_000).mean()) for policy in policies]
        return {"best_reply": prl.best_reply_total(env), "constant_policy_returns": returns}
    if env.name == "Hotelling-v0":
        rollouts = [prl.rollout(run.policy(seed), env, key, 1024) for seed in range(SEED_COUNT)]
        profits = [float(rollout.returns.sum() / rollout.lengths.sum()) for rollout in rollouts]
        return {"profit_per_round": profits, "best": prl.best_profits(env)._asdict()}
    return {}


def summarize_scores(run):
    """Returns the mean score of `run`, its confidence interval, each seed's score and the steps."""
    return run.summary()[["score", "low", "high"]].iloc[0].to_dict() | {
        "seeds": run.scores.values.round(2).tolist(),
        "env_steps": int(run.env_steps[0]),
    }


def measure_preset(build_preset, *args):
    """Measures the score and the CPU time per seed of `build_preset(*args)`, once compiled."""
    agent, env, env_steps = build_preset(*args)
    options = {"seeds": SEED_COUNT, "eval_episodes": 1024, "progress": False}
    compile_steps = max(agent.steps_per_iteration, getattr(agent, "learning_starts", 0) * 2)
    prl.run(agent, env, compile_steps, **options)
    seconds, run = measure_cpu_time(lambda: prl.run(agent, env, env_steps, **options))
    scores = summarize_scores(run) | compute_reference_scores(run, env)
    return scores | {"core_seconds": seconds / SEED_COUNT}


def measure_defaults(agent_name, env_name, env_steps):
    """Measures the scores of an agent with default hyperparameters and of a random policy."""
    env = prl.make(env_name)
    random_policy = RandomPolicy(env.observation_space, env.action_space)
    random_returns = prl.evaluate(random_policy, env, jax.random.key(0), 1024, sample=True)
    run = prl.run(AGENTS[agent_name](), env, env_steps, seeds=4, eval_episodes=256, progress=False)
    return summarize_scores(run) | {"random": float(random_returns.mean())}


# Presets for these environments are measured by other suites or by the explicit rows below.
EXCLUDED_ENV_KEYWORDS = ("MinAtar", "othello", "pgx/", "PrisonersDilemma")
ROWS = {
    f"{agent_name} on {env_name}": (measure_preset, prl.preset, agent_name, env_name)
    for agent_name in PRESETS
    for env_name in PRESETS[agent_name]
    if not any(keyword in env_name for keyword in EXCLUDED_ENV_KEYWORDS)
} | {
    "ppo on MemoryChain-bsuite, without memory": (measure_preset, build_feedforward_preset, "ppo"),
    "a3c on MemoryChain-bsuite, without memory": (measure_preset, build_feedforward_preset, "a3c"),
    "ppo with memory on CartPole without velocities": (
        measure_preset,
        build_partially_observable_preset,
    ),
    "a3c on PrisonersDilemma-v0, tit-for-tat and Pavlov": (
        measure_preset,
        build_opponent_pool_preset,
    ),
}
# These environments are held out: no default hyperparameter was tuned on them.
ROWS |= {
    f"default {agent_name} on {env_name}": (measure_defaults, agent_name, env_name, env_steps)
    for agent_names, env_name, env_steps in [
        ("ppo a3c a2c reinforce dqn c51 pqn", "Catch-bsuite", 200_000),
        ("ppo a3c a2c reinforce", "Reacher-misc", 500_000),
        ("ddpg td3 sac", "Reacher-misc", 50_000),
    ]
    for agent_name in agent_names.split()
}
