"""The stages of an iteration, each as a fused GPU kernel or in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import kernels
from purejaxrl.agents.components.actor_critic import RolloutOutputs, reshape_step_losses
from purejaxrl.agents.components.kernel_rollout import collect_in_kernel
from purejaxrl.agents.components.losses import LossResult, validate_loss
from purejaxrl.agents.components.minibatches import split_minibatches, take_rows
from purejaxrl.agents.components.optimization import (
    GradientStep,
    Learner,
    Optimizer,
    compute_global_norm,
    scan_minibatches,
)
from purejaxrl.agents.components.replay import (
    LEARNED_FIELDS,
    Replay,
    ReplayState,
    weight_td_losses,
)
from purejaxrl.agents.components.rollout import (
    ActFunction,
    Actors,
)
from purejaxrl.envs import Env, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.metrics import Metrics
from purejaxrl.networks import ActorCriticOutputs
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.policies.q_value import QNetworkPolicy
from purejaxrl.replay import Transitions
from purejaxrl.type_aliases import Params, PRNGKey, PyTree

# Maps the network's outputs for a whole rollout to the `[T * B]` targets.
type TargetFunction[Targets] = Callable[[ActorCriticOutputs | RolloutOutputs], Targets]


class _ReplayCarry(NamedTuple):
    """The `LEARNED_FIELDS` of a state. The kernels need the sets of parameters first."""

    params: Params
    target_params: Params
    optimizer_state: optax.OptState
    steps_since_target_update: Array


@dataclasses.dataclass(frozen=True)
class KernelStages[PolicyType: ActorCriticPolicy | QNetworkPolicy]:
    """Runs each stage for `policy` as `mode` selects: "xla", "triton" or "auto"."""

    mode: str
    policy: PolicyType

    def collect_rollout(
        self,
        env: Env,
        actors: Actors,
        key: PRNGKey,
        num_steps: int,
        reset_memory: str = "episode",
        act: ActFunction | None = None,
    ) -> tuple[Actors, Trajectory, Metrics]:
        """Returns the result of `actors.play` with actions sampled from the policy.

        XLA calls `act`, if given, in place of the policy's `sample_actions`. A kernel does not.
        """
        act, initial_memory = act or self.policy.sample_actions, self.policy.initial_memory()
        return self._select_implementation(
            functools.partial(collect_in_kernel, self.policy, env, actors, key, num_steps),
            lambda: actors.play(env, act, key, num_steps, initial_memory, reset_memory),
            is_required=False,
        )

    def apply_network[Result](
        self, function: Callable[[], Result], use_xla: Callable[[], Result] | None = None
    ) -> Result:
        """Returns the result of `function`, which applies the policy's network to a batch."""
        return self._select_implementation(
            lambda layout: kernels.call_with_forward_kernel(function, layout, self.policy.params),
            use_xla or function,
        )

    def forward(
        self: "KernelStages[ActorCriticPolicy]", views: View, chunk_count: int = 1
    ) -> RolloutOutputs:
        """Returns the action outputs and the values of `[N]` views.

        XLA computes them in `chunk_count` parts, which limits the memory for activations.
        """

        def forward_chunk(views: View) -> RolloutOutputs:
            outputs = self.policy.forward(views)
            return RolloutOutputs(outputs.action_outputs, outputs.value)

        def use_xla() -> RolloutOutputs:
            if chunk_count == 1:
                return forward_chunk(views)
            return flatten_time(jax.lax.map(forward_chunk, split_minibatches(views, chunk_count)))

        return self.apply_network(functools.partial(forward_chunk, views), use_xla)

    def scan_minibatches[Examples, Record](
        self,
        compute_losses: Callable[[Params, Examples], LossResult],
        step: GradientStep[PyTree, Record],
        carry: PyTree,
        examples: Examples,
        indices: Array,
    ) -> tuple[PyTree, Record]:
        """Runs `optimization.scan_minibatches` on the `[steps, T, B]` `indices` of `examples`."""

        def compute_indexed_losses(params: Params, indices: Array) -> LossResult:
            return compute_losses(params, take_rows(examples, indices))

        def use_kernel(layout: kernels.ParameterLayout) -> tuple[PyTree, Record]:
            result = kernels.scan_minibatches(
                lambda params, _, examples: compute_losses(params, examples),
                *(step, carry, examples, indices[:, 0], layout),
            )
            return result.carry, result.records

        return self._select_implementation(
            use_kernel, lambda: scan_minibatches(compute_indexed_losses, step, carry, indices)
        )

    def learn_from_rollout[Targets](
        self: "KernelStages[ActorCriticPolicy]",
        compute_losses: Callable[[Params, Trajectory, TargetFunction[Targets]], LossResult],
        compute_targets: TargetFunction[Targets],
        optimizer: Optimizer,
        learner: Learner,
        batch: Trajectory,
    ) -> tuple[Learner, Array, dict[str, Array]]:
        """Takes one gradient step on all `[T, B]` steps of `batch`.

        XLA computes the targets from the forward pass of the loss. A kernel needs them beforehand.

        Args:
            compute_losses: Maps parameters, flattened steps and a function that returns their
                targets to the losses and metrics.
            compute_targets: That function, for the whole of `batch`.
            optimizer: The optimiser.
            learner: The policy's parameters, and the optimiser's state.
            batch: The rollout.

        Returns:
            The next learner, the gradient's norm, and the `[T, B]` metrics with "loss".
        """
        steps = flatten_time(batch)

        def compute_mean_loss(
            params: Params, get_targets: TargetFunction[Targets]
        ) -> tuple[Array, dict[str, Array]]:
            result = compute_losses(params, steps, get_targets)
            return reshape_step_losses(result, batch.reward.shape)

        def use_xla() -> tuple[Learner, Array, dict[str, Array]]:
            compute_gradients = jax.grad(compute_mean_loss, has_aux=True)
            grads, metrics = compute_gradients(learner.params, compute_targets)
            grad_norm = compute_global_norm(grads)
            return optimizer.apply_gradients(learner, grads, grad_norm), grad_norm, metrics

        def compute_example_losses(
            params: Params, _: Learner, examples: tuple[Trajectory, Targets]
        ) -> LossResult:
            steps, targets = examples
            result = compute_losses(params, steps, lambda _: targets)
            return validate_loss(result, len(steps.reward))[0], {}

        def use_kernel(layout: kernels.ParameterLayout) -> tuple[Learner, Array, dict[str, Array]]:
            targets = compute_targets(self.forward(steps.view))
            indices = jnp.arange(batch.reward.size, dtype=jnp.int32)[None]
            result = kernels.scan_minibatches(
                compute_example_losses, optimizer.step, learner, (steps, targets), indices, layout
            )
            # "loss" depends on both the actor and the critic, which that kernel evaluates apart.
            _, metrics = self.apply_network(
                lambda: compute_mean_loss(learner.params, lambda _: targets)
            )
            return result.carry, result.records["grad_norm"][0], metrics

        return self._select_implementation(use_kernel, use_xla)

    def learn_from_replay[State: ReplayState](
        self,
        replay: Replay,
        compute_losses: Callable[[State, Params, Transitions], LossResult],
        step: Callable[[State, Params, Array, dict[str, Array]], tuple[State, Metrics]],
        learn_in_xla: Callable[[State], tuple[State, Metrics]],
        state: State,
        batch: Transitions,
    ) -> tuple[State, Metrics]:
        """Returns the result of `replay.learn_after_warmup(learn_in_xla, state, batch)`.

        Args:
            replay: The agent's replay settings.
            compute_losses: Maps the state before a gradient step, the differentiated parameters
                and a minibatch to the unweighted losses and the metrics.
            step: Maps that state, the gradient, its norm and the mean metrics to the next state and
                the step's metrics.
            learn_in_xla: All gradient steps in plain JAX, from those two functions.
            state: The state before learning.
            batch: The transitions of all gradient steps.
        """

        def get_carry(state: State) -> _ReplayCarry:
            return _ReplayCarry(**{name: getattr(state, name) for name in LEARNED_FIELDS})

        def compute_weighted_losses(
            params: Params, carry: _ReplayCarry, minibatch: Transitions
        ) -> LossResult:
            result = compute_losses(state.replace(**carry._asdict()), params, minibatch)
            return weight_td_losses(result, minibatch)

        def step_after_warmup(
            carry: _ReplayCarry, grads: Params, grad_norm: Array, metrics: dict[str, Array]
        ) -> tuple[_ReplayCarry, Metrics]:
            next_state, record = step(state.replace(**carry._asdict()), grads, grad_norm, metrics)
            is_ready = state.warmup_steps_remaining == 0
            return optax.tree.where(is_ready, get_carry(next_state), carry), record

        def finish_learning(
            learn: Callable[[State], tuple[State, Metrics]], state: State
        ) -> PyTree:
            # The replay buffer is left out, since "auto" returns these arrays from a conditional.
            state, metrics = replay.learn_after_warmup(learn, state, batch)
            return get_carry(state), state.priorities, metrics

        def use_kernel(layout: kernels.ParameterLayout) -> PyTree:
            indices = jnp.arange(len(batch.reward), dtype=jnp.int32).reshape(replay.num_updates, -1)
            carry, records, td_error = kernels.scan_minibatches(
                *(compute_weighted_losses, step_after_warmup, get_carry(state), batch, indices),
                layout,
                unreduced_name="td_error",
                part_count=replay.num_updates * replay.accumulate_batches,
            )
            # The kernel has applied the warm-up to the carry, for which XLA would take a launch for
            # each array shape. The metrics and the priorities remain.
            metrics = records | {"td_error": cast(Array, td_error)}
            return finish_learning(lambda state: (state, metrics), state.replace(**carry._asdict()))

        carry, priorities, metrics = self._select_implementation(
            use_kernel, lambda: finish_learning(learn_in_xla, state)
        )
        return state.replace(**carry._asdict(), priorities=priorities), metrics

    def _select_implementation[Result](
        self,
        use_kernel: Callable[[kernels.ParameterLayout], Result],
        use_xla: Callable[[], Result],
        is_required: bool = True,
    ) -> Result:
        return kernels.select_implementation(
            self.mode, self.policy.network, self.policy.params, use_kernel, use_xla, is_required
        )
