"""Time for purejaxrl, rejax and stable-baselines3 to reach a score. It needs the `sb3` extra.

One protocol applies to every library. Its greedy policy is evaluated at the same step counts, on
the same episodes of the gymnax environment, and evaluation is not timed. The target is reached at
the first of two consecutive evaluations that meet it. From the preset's budget onward, one
evaluation is sufficient. The reported time is the median over seeds.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from baseline_settings import get_candidate_settings
from flax import struct
from timing import measure_wall_time
from workloads import RejaxConfig, build_rejax_algorithm

import purejaxrl as prl

SEED_COUNTS = {"ours": 5, "rejax": 5, "sb3": 3}
TIMEOUT_SECONDS = {"rejax": 12.0, "sb3": 50.0}  # of training, for each seed
EPISODE_COUNT, KEY = 256, jax.random.key(0)
TARGET_SCORES = {
    ("ppo", "CartPole-v1"): 495,
    ("ppo", "Acrobot-v1"): -80,
    ("ppo", "Pendulum-v1"): -165,
    ("a2c", "CartPole-v1"): 495,
    ("dqn", "CartPole-v1"): 495,
    ("dqn", "MountainCar-v0"): -110,
    ("pqn", "CartPole-v1"): 495,
    ("sac", "Pendulum-v1"): -155,
    ("td3", "Pendulum-v1"): -155,
}


class BaselinePolicy(prl.Policy):
    """Wraps a baseline's `select_action(weights, observation)` for `prl.evaluate`."""

    select_action: object = struct.field(pytree_node=False)
    weights: object = None

    def act(self, observation, *, memory=None, key=None, legal_actions=None):
        return self.select_action(self.weights, observation), memory


class Trainer(NamedTuple):
    compile_seconds: float
    train_seed: Callable  # (seed, tracker) -> None; trains until the `ScoreTracker` stops it


class ScoreTracker:
    """Evaluates the successive policies of one seed, and decides when training stops."""

    def __init__(self, env, target_score, budget, timeout=math.inf):
        self.env, self.target_score, self.budget, self.timeout = env, target_score, budget, timeout
        self.first_success = None  # the start of the current streak of scores that meet the target
        self.last_evaluation = None

    def evaluate_policy(self, seconds, env_steps, policy):
        """Records the score of `policy`, and returns whether training should stop."""
        score = float(prl.evaluate(policy, self.env, KEY, EPISODE_COUNT).mean())
        self.last_evaluation = {"seconds": seconds, "env_steps": env_steps, "score": score}
        if score >= self.target_score:
            is_confirmed = self.first_success is not None or env_steps >= self.budget
            self.first_success = self.first_success or self.last_evaluation
            return is_confirmed
        self.first_success = None
        return seconds > self.timeout

    @property
    def reported_evaluation(self):
        """The first success of the final streak, even if unconfirmed, or else the last score."""
        return self.first_success or self.last_evaluation

    def get_result(self):
        return self.reported_evaluation | {"reached": self.first_success is not None}


def generate_evaluation_steps(budget):
    """Returns an infinite geometric sequence of step counts, with ratio 1.2, through `budget`."""
    return (round(budget * 1.2**exponent) for exponent in itertools.count(-16))


def build_our_trainer(agent, env, budget):
    def time_training(env_steps, seed=0):
        key = jax.random.key(seed)
        seconds, _ = measure_wall_time(
            lambda: jax.block_until_ready(prl.train(agent, env, key, env_steps, log_points=1))
        )
        return seconds

    def train_seed(seed, tracker):
        options = {"snapshot_every": 1, "eval_episodes": 0, "progress": False}
        run = prl.run(agent, env, budget, seeds=[seed], **options)
        for min_steps in generate_evaluation_steps(budget):
            if min_steps > budget:
                break
            env_steps = next(steps for steps in run.snapshots if steps >= min_steps)
            if tracker.evaluate_policy(0, env_steps, run.policy(snapshot=env_steps)):
                break
        # Snapshots are slow, so the reported time is of a second run without them.
        evaluation = tracker.reported_evaluation
        evaluation["seconds"] = time_training(evaluation["env_steps"], seed)

    first_call_seconds = time_training(budget)
    return Trainer(first_call_seconds - time_training(budget), train_seed)


def build_rejax_trainer(agent_name, settings, env, budget):
    algorithm = build_rejax_algorithm(RejaxConfig(agent_name.upper(), settings), env)

    @jax.jit
    def init_state(key):
        # The cast to the dtypes that an iteration returns makes `train_until` compile only once.
        state = algorithm.init_state(key)
        template = jax.eval_shape(algorithm.train_iteration, state)
        return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, template)

    @jax.jit
    def train_until(state, env_steps):
        return jax.lax.while_loop(
            lambda state: state.global_step < env_steps, algorithm.train_iteration, state
        )

    def select_action(state, observation):
        if agent_name == "td3":
            return algorithm.make_act(state)(observation, KEY).reshape(-1)
        if algorithm.normalize_observations:
            observation = algorithm.normalize_obs(state.obs_rms_state, observation)
        if agent_name in ("dqn", "pqn"):
            return algorithm.agent.apply(state.q_ts.params, observation[None])[0].argmax()
        params = state.actor_ts.params
        mode = algorithm.actor.apply(params, observation[None], method="_action_dist").mode()[0]
        return jnp.tanh(mode) * algorithm.actor.action_scale if agent_name == "sac" else mode

    def time_call(function, *args):
        return measure_wall_time(lambda: jax.block_until_ready(function(*args)))

    def train_seed(seed, tracker):
        total_seconds, state = time_call(lambda: init_state(jax.random.key(seed)))
        for env_steps in generate_evaluation_steps(budget):
            seconds, state = time_call(train_until, state, env_steps)
            total_seconds += seconds
            policy = BaselinePolicy(env.observation_space, env.action_space, select_action, state)
            if tracker.evaluate_policy(total_seconds, int(state.global_step), policy):
                break

    compile_seconds, _ = time_call(lambda: train_until(init_state(KEY), 0))
    return Trainer(compile_seconds, train_seed)


def build_sb3_trainer(agent_name, settings, env, budget):
    from sb3_baseline import train_incrementally

    def train_seed(seed, tracker):
        evaluation_steps = generate_evaluation_steps(budget)
        checkpoints = train_incrementally(agent_name, settings, env, seed, evaluation_steps)
        for seconds, env_steps, select_action in checkpoints:
            policy = BaselinePolicy(env.observation_space, env.action_space, select_action)
            if tracker.evaluate_policy(seconds, env_steps, policy):
                break

    return Trainer(0.0, train_seed)


def get_sort_key(result):
    """Orders results by time, with those that did not reach the target last."""
    return not result["reached"], result["seconds"]


def measure_median_seed(trainer, create_tracker, seed_count):
    """Returns the median seed's result. It stops once most seeds have missed the target."""
    results = []
    for seed in range(seed_count):
        tracker = create_tracker()
        trainer.train_seed(seed, tracker)
        results.append(tracker.get_result())
        if sum(not result["reached"] for result in results) > seed_count // 2:
            break
    results.sort(key=get_sort_key)
    failures = [result for result in results if not result["reached"]]
    median = failures[0] if len(failures) > seed_count // 2 else results[seed_count // 2]
    return median | {"compile_seconds": trainer.compile_seconds, "seeds": results}


def measure_task(agent_name, env_name, target_score):
    """Measures our preset, and each baseline with the fastest of its candidate settings."""
    agent, env, budget = prl.preset(agent_name, env_name)
    create_tracker = functools.partial(ScoreTracker, env, target_score, budget)
    trainer = build_our_trainer(agent, env, budget)
    our_result = measure_median_seed(trainer, create_tracker, SEED_COUNTS["ours"])
    row = {"target": target_score, "ours": our_result}
    assert our_result["reached"], row
    for baseline, build_trainer in {"rejax": build_rejax_trainer, "sb3": build_sb3_trainer}.items():
        results, timeout = [], TIMEOUT_SECONDS[baseline]
        for source, settings in get_candidate_settings(baseline, agent_name, env_name).items():
            result = measure_median_seed(
                build_trainer(agent_name, settings, env, budget),
                functools.partial(create_tracker, timeout),
                SEED_COUNTS[baseline],
            )
            results.append(result | {"settings": source})
            if result["reached"]:  # a later candidate matters only if it is faster
                timeout = result["seconds"]
        if results:
            row[baseline] = min(results, key=get_sort_key)
    return row


ROWS = {
    f"{agent_name} on {env_name}": (measure_task, agent_name, env_name, target_score)
    for (agent_name, env_name), target_score in TARGET_SCORES.items()
}
