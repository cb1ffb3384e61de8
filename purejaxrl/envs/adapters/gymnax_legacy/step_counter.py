"""Determines whether `state.time` of gymnax 0.x code counts the steps of an episode."""

from jax import Array

from purejaxrl._jax.dataflow import Dataflow
from purejaxrl._jax.tracing import are_concrete
from purejaxrl.envs.adapters.gymnax_legacy.random_episodes import (
    MAX_RANDOM_STEPS,
    collect_random_episodes,
)
from purejaxrl.envs.adapters.gymnax_legacy.transition import take_step
from purejaxrl.envs.adapters.simulator import Simulator
from purejaxrl.envs.adapters.space_inference import infer_action_space
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PRNGKey


def is_time_step_count(env: Simulator, state: EnvState, params: EnvParams) -> bool:
    """Returns whether `state.time` starts at 0 and increases by 1 in each `step_env`.

    Args:
        env: A subclass of gymnax's `Environment`.
        state: The shapes of its initial state.
        params: Its parameters, which may be traced.
    """
    if getattr(state.time, "shape", None) != ():
        return False

    def compute_times(
        key: PRNGKey, state: EnvState, action: Array, params: EnvParams
    ) -> dict[str, Array]:
        stepped = take_step(env, "step_env", key, state, action, params).state
        _, initial = env.reset(key, params)
        return {"initial": initial.time, "before": state.time, "after": stepped.time}

    action = infer_action_space(env, params).zero()
    dataflow = Dataflow(compute_times, make_key(0), state, action, params)
    if dataflow.is_increment("after", "before") and dataflow.fold_constants(["initial"]) == [0]:
        return True
    if not are_concrete(params):  # Random episodes would test only the default parameters.
        return False
    limit = int(params.max_steps_in_episode)  # 1 may be gymnax's placeholder
    max_steps = min(limit, MAX_RANDOM_STEPS) if limit > 1 else MAX_RANDOM_STEPS
    episodes = collect_random_episodes(env, "step_env", params, max_steps=max_steps)
    return bool(episodes.time_counts_steps.all())
