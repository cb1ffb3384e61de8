"""Soft actor-critic, with its temperature learnt (Haarnoja et al., 2018)."""

from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl.agents import fields
from purejaxrl.agents.continuous import ContinuousAgent
from purejaxrl.agents.replaying import ReplayState
from purejaxrl.envs import Env


@fields.with_inherited_docs
class SAC(ContinuousAgent, kw_only=True):
    """Soft actor-critic: a Gaussian actor that is paid for its entropy.

    Attributes:
        temperature: The price of entropy at first.
        learn_temperature: Move the temperature so that the entropy meets its target.
        target_entropy: That target for each dimension of an action between -1 and 1.
    """

    stochastic: ClassVar[bool] = True

    temperature: float = fields.coefficient(0.2, "finite and above 0")
    learn_temperature: bool = fields.switch(True)
    target_entropy: float = fields.coefficient(-1.0, "of any sign")

    def _fresh_params(self, env: Env, key: Array) -> dict[str, Any]:
        learnt = {"log_temperature": jnp.log(jnp.float32(self.temperature))}
        return super()._fresh_params(env, key) | (learnt if self.learn_temperature else {})

    def _followed(self, params: Any) -> Any:
        return {"critics": params["critics"]}

    def _optimizer_of(self, part: str) -> Any:
        # The user's might decay the temperature as a weight, or take only matrices.
        return optax.adam if part == "log_temperature" else self.optimizer

    def _spread(self, params: Any) -> Any:
        return jnp.exp(params["log_temperature"]) if self.learn_temperature else self.temperature

    def _next_values(self, online: Any, target: Any, inputs: Any, noise: Array) -> Array:
        actions, log_density = online.sample(inputs, noise)
        return target.compute_min_q_value(inputs, actions) - online.spread * log_density

    def _improve(self, state: ReplayState, policy: Any, inputs: Any, noise: Array) -> Any:
        def loss(actor: Any) -> tuple[Array, Array]:
            actions, log_density = policy.replace(params={"actor": actor}).sample(inputs, noise)
            losses = policy.spread * log_density - policy.compute_min_q_value(inputs, actions)
            return losses.mean(), -log_density.mean()

        state, actor_loss, entropy, _ = self._descend(state, "actor", loss)
        if self.learn_temperature:
            excess = entropy - self.target_entropy * noise.shape[1]
            state, *_ = self._descend(state, "log_temperature", lambda x: (x * excess, None))
        return state, {"actor_loss": actor_loss, "entropy": entropy, "temperature": policy.spread}
