"""Calls and analyses one step of gymnax 0.x code."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl._jax.dataflow import Dataflow
from purejaxrl.envs.adapters.simulator import Simulator, Transition, replace_limit
from purejaxrl.envs.adapters.wrapper_chain import get_legal_actions
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, PyTree

type StepMethod = Literal["step", "step_env"]

# The positions of two arguments of the function that `StepDataflow` traces.
_LIMIT_INDEX, _STATE_INDEX = 0, 2


def take_step(
    env: Simulator,
    method: StepMethod,
    key: PRNGKey,
    state: EnvState,
    action: Array,
    params: EnvParams,
) -> Transition:
    """Calls `method` of `env`. Separate `terminated` and `truncated` flags are merged as `done`."""
    observation, state, reward, *flags, info = getattr(env, method)(key, state, action, params)
    done = functools.reduce(jnp.logical_or, (jnp.asarray(flag, bool).reshape(()) for flag in flags))
    return Transition(observation, state, reward, done, dict(info))


class StepDataflow(Dataflow):
    """The dataflow of a step. Its outputs are the fields of `Transition`, and `final_view`.

    `final_view` is the observation with its action mask. `info` contains only the keys.
    """

    def __init__(
        self,
        env: Simulator,
        method: StepMethod,
        key: PRNGKey,
        state: EnvState,
        action: Array,
        params: EnvParams,
    ) -> None:
        self._is_limit_static = _is_limit_static(params)

        def step(
            limit: Array, key: PRNGKey, state: EnvState, action: Array, params: EnvParams
        ) -> dict[str, PyTree]:
            params = params if self._is_limit_static else replace_limit(params, limit)
            result = take_step(env, method, key, state, action, params)
            final_view = result.observation, get_legal_actions(env, result.state, params)
            return result._asdict() | {"final_view": final_view, "info": dict.fromkeys(result.info)}

        self._arguments = params.max_steps_in_episode, key, state, action, params
        super().__init__(step, *self._arguments)

    def reads_limit(self, name: str) -> bool | None:
        """Returns whether output `name` depends on the time limit other than through `done`.

        The result is None for a static limit, which the traced step contains as a constant.
        """
        if self._is_limit_static:
            return None
        excluded = () if name == "done" else self.find_disjuncts("done")
        limit = self.inputs[_LIMIT_INDEX]
        return self.uses_argument(name, _LIMIT_INDEX) and self.depends_on(name, limit, excluded)

    def can_end(self) -> bool:
        """Returns False if `done` is the constant False."""
        (done,) = self.fold_constants(["done"])
        return done is None or bool(done)

    def selects_reset(self) -> bool:
        """Returns whether `done` selects the observation and the state, as a reset does."""
        return all(self.is_selected_by(name, "done") for name in ("observation", "state"))

    def discards_state(self) -> bool:
        """Returns whether the state returned with `done` is independent of the previous state."""
        return not self.depends_on("state", self.inputs[_STATE_INDEX], true_flag="done")

    def compute_final_view(self) -> tuple[Observation, Array | None]:
        """Returns the observation and action mask from before the reset that `done` selects."""
        return self.evaluate_with_false_flag("done", "final_view", *self._arguments)


def _is_limit_static(params: EnvParams) -> bool:
    """Returns whether `max_steps_in_episode` is part of the pytree's structure, and not a leaf."""
    structure: object = jax.tree.structure(replace_limit(params, 1))
    return structure != jax.tree.structure(replace_limit(params, 2))
