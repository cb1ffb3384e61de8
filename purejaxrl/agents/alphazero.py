"""AlphaZero, with PUCT or Gumbel search."""

import warnings
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import build_component, game_evaluation
from purejaxrl.agents.components.losses import (
    LossInputs,
    LossResult,
    average_metrics,
    validate_loss,
)
from purejaxrl.agents.components.minibatches import split_minibatches
from purejaxrl.agents.components.optimization import Learner, Optimizer, scan_minibatches
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.agents.components.self_play import SelfPlayState, collect_self_play
from purejaxrl.envs import Discrete
from purejaxrl.errors import ConfigError
from purejaxrl.games import Game
from purejaxrl.metrics import Metrics
from purejaxrl.networks import PolicyValue, PolicyValueOutputs, ResMLP, init_params
from purejaxrl.policies.tree_search import GamePolicy, infer_game_observation_space
from purejaxrl.replay import Examples, SelfPlayBuffer
from purejaxrl.search import MAX_SIMULATIONS, PUCT, ActionSelectionRule, Gumbel, get_named_player
from purejaxrl.type_aliases import Params, PRNGKey

MAX_EXAMPLES = 2**24  # so that float32 counts them exactly


class AlphaZeroState(AgentState, kw_only=True):
    """The training state of `AlphaZero`."""

    params: Params
    optimizer_state: optax.OptState
    best: tuple[Params, optax.OptState] | None  # those two as gating last accepted them
    accepted: Array  # [], the networks that gating has accepted
    self_play_state: SelfPlayState
    replay_buffer: SelfPlayBuffer


class SearchTargets(NamedTuple):
    """The targets of `AlphaZero` for `B` positions.

    Attributes:
        probabilities: The `[B, A]` move probabilities from the search.
        value: The `[B]` value targets, for the player to move.
    """

    probabilities: Array
    value: Array


class AlphaZero(Agent[AlphaZeroState, GamePolicy, Game], kw_only=True):
    """Self-play with tree search, for two-player games. A step is one ply.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        sampled_plies: The opening plies of a game that are sampled at temperature 1.
        random_share: The fraction of those that are uniformly random. Value targets stop at them.
        simulations: The simulations in each move's search.
        search: "gumbel" for sequential halving, or "puct".
        c_puct: The weight of the prior in PUCT.
        noise_alpha: The concentration of PUCT's Dirichlet noise.
        noise_fraction: The weight of that noise in the root's prior.
        considered_moves: The maximum number of root moves that Gumbel search compares.
        c_visit: Gumbel search adds (c_visit + max visits) * c_scale * value to each logit.
        c_scale: The scale of the values in Gumbel search. See `c_visit`.
        rescale_values: Rescale the values at each node of Gumbel search to [0, 1].
        window: Learn from the games that ended in this many latest iterations.
        buffer_size: The maximum number of examples in that window.
        batch_size: The examples in one minibatch.
        num_updates: The gradient steps in one iteration.
        symmetries: Transform each example by a random one of the game's symmetries.
        value_lambda: 1 regresses on each game's result. Less mixes in later search values.
        value_coef: The weight of the value loss, which is the full squared error.
        learning_rate: The optimiser's learning rate.
        anneal_learning_rate: Decay every learning rate linearly to zero over the budget.
        max_grad_norm: The limit on the global norm of a gradient. None disables clipping.
        optimizer: A function from a learning rate to an optax transformation.
        torso: The hidden layers of the network that selects actions.
        gating: Keep a new network only if it beats the best one, which does the self-play.
        gate_period: The iterations between gating matches.
        gate_games: The games in each gating match.
        gate_threshold: The fraction of the decisive games that the new network must win.
        opponents: The fixed players that the network, without search, is rated against.
        rating_period: The iterations between ratings.
        rating_games: The games against each opponent.

    References:
        Silver et al., 2018, https://doi.org/10.1126/science.aar6404
        Danihelka et al., 2022, https://openreview.net/forum?id=bERaNdoegnO
    """

    plays_games: ClassVar[bool] = True

    num_envs: int = fields.size(256)
    num_steps: int = fields.size(16)
    sampled_plies: int = fields.count(12, minimum=0)
    random_share: float = fields.coefficient(0.5, maximum=1)

    simulations: int = fields.size(16, maximum=MAX_SIMULATIONS)
    search: str = fields.choice("gumbel", "puct")
    c_puct: float = fields.coefficient(1.5)
    noise_alpha: float = fields.coefficient(0.5, above=0)
    noise_fraction: float = fields.coefficient(0.25, maximum=1)
    considered_moves: int = fields.size(8)
    c_visit: float = fields.coefficient(50.0)
    c_scale: float = fields.coefficient(1.0)
    rescale_values: bool = fields.switch(False)

    window: int = fields.size(8, maximum=MAX_EXAMPLES)
    buffer_size: int = fields.size(500_000, maximum=MAX_EXAMPLES)
    batch_size: int = fields.size(512)
    num_updates: int = fields.size(32)
    symmetries: bool = fields.switch(True)
    value_lambda: float = fields.coefficient(0.9, maximum=1)
    value_coef: float = fields.coefficient(2.0)

    learning_rate: float = fields.coefficient(3e-3)
    anneal_learning_rate: bool = fields.switch(True)
    max_grad_norm: float | None = fields.coefficient(None, above=0, allow_infinite=True)
    optimizer: fields.OptimizerFactory = fields.optimizer(optax.adam)
    torso: nn.Module = fields.module(ResMLP(128))

    gating: bool = fields.switch(False)
    gate_period: int = fields.size(16)
    gate_games: int = fields.size(128)
    gate_threshold: float = fields.coefficient(0.6, maximum=1)
    opponents: tuple[str, ...] = fields.players("random", "greedy", "uct")
    rating_period: int = fields.count(32)
    rating_games: int = fields.size(32)

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    @property
    def milestone_period(self) -> int | None:
        """The period of gating, so that `prl.run` saves each accepted network."""
        return self.gate_period if self.gating else None

    def count_milestones(self, state: AlphaZeroState) -> Array:
        """Returns the number of networks that gating has accepted."""
        return state.accepted

    def validate(self, env: Game) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent = super().validate(env)
        get_named_player(env.opponent)
        if agent.buffer_size < env.max_plies:
            raise ConfigError(
                f"buffer_size={agent.buffer_size} is less than one game of {env.max_plies} plies"
            )
        return agent

    def list_inapplicable_fields(self, env: Game) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        return (
            *(() if self.search == "gumbel" else ("considered_moves", "rescale_values")),
            *(() if self.gating else ("gate_period", "gate_games")),
            *(() if self.opponents else ("rating_games",)),
        )

    def check_budget(self, env_steps: int) -> None:
        """Raises `ConfigError` if a new run would end before its first gating match."""
        if self.gating and env_steps < (required := self.gate_period * self.steps_per_iteration):
            raise ConfigError(
                f"gate_period={self.gate_period} needs env_steps of {required} or more"
            )

    def review(self, metrics: Mapping[str, np.ndarray], final: bool) -> None:
        """Warns at the end of a run if almost none of its games ended."""
        if final and (metrics["examples"] < self.num_envs).any():
            warnings.warn(
                "AlphaZero's window is almost empty, since few games have ended; raise env_steps "
                "or window, or lower num_envs",
                stacklevel=3,
            )

    def build_network(self, env: Game) -> PolicyValue:
        """Returns the policy and value network for the game."""
        return PolicyValue(self.torso, env.num_actions)

    def init_params(self, env: Game, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        return init_params(self.build_network(env), key, infer_game_observation_space(env).zeros(1))

    def build_policy(self, env: Game, state: AlphaZeroState | None, params: Params) -> GamePolicy:
        """Returns the policy with `params`. It does not depend on `state`."""
        rule: ActionSelectionRule = PUCT(self.c_puct, self.noise_alpha, self.noise_fraction)
        if self.search == "gumbel":
            rule = Gumbel(self.c_visit, self.c_scale, self.considered_moves, self.rescale_values)
        return GamePolicy(
            observation_space=infer_game_observation_space(env),
            action_space=Discrete(env.num_actions),
            game=env,
            network=self.build_network(env),
            params=params,
            rule=rule,
            simulations=self.simulations,
        )

    def policy(self, env: Game, state: AlphaZeroState) -> GamePolicy:
        """Returns the policy with the latest network, or with `gating` the best one."""
        params, optimizer_state = state.best or (state.params, state.optimizer_state)
        return self.build_policy(env, state, compute_evaluation_params(params, optimizer_state))

    def init(self, env: Game, key: PRNGKey) -> AlphaZeroState:
        """Returns the initial training state, with new games and an empty buffer."""
        run_key, params_key = jax.random.split(key)
        params = self.init_params(env, params_key)
        optimizer_state = build_component(Optimizer, self).init(params)
        games = SelfPlayState.create(env, self.num_envs)
        _, example, _ = collect_self_play.eval_shape(
            games,
            self.build_policy(env, None, params),
            run_key,
            self.num_steps,
            self.sampled_plies,
            self.random_share,
        )
        max_examples = self.num_envs * (self.window * self.num_steps + env.max_plies)
        capacity = min(self.buffer_size, max_examples)
        return AlphaZeroState(
            key=run_key,
            params=params,
            optimizer_state=optimizer_state,
            best=(params, optimizer_state) if self.gating else None,
            accepted=jnp.int32(0),
            self_play_state=games,
            replay_buffer=SelfPlayBuffer.empty(example, env.max_plies, capacity, self.window),
        )

    def collect(
        self, env: Game, state: AlphaZeroState, key: PRNGKey
    ) -> tuple[AlphaZeroState, Examples, Metrics]:
        """Plays, stores the games that end, and samples the minibatches of this iteration."""
        play_key, sample_key, symmetry_key = jax.random.split(key, 3)
        policy, games = self.policy(env, state), state.self_play_state
        next_games, plies, metrics = collect_self_play(
            games, policy, play_key, self.num_steps, self.sampled_plies, self.random_share
        )
        buffer = state.replay_buffer.add(plies, games.ply_counts, self.value_lambda)
        batch = buffer.sample(sample_key, self.num_updates * self.batch_size)
        if self.symmetries and (symmetries := env.symmetries()):
            count = len(symmetries.cells)
            indices = jax.random.randint(symmetry_key, batch.value.shape, 0, count, jnp.int32)
            batch = batch.apply_symmetry(symmetries, indices)
        metrics["examples"] = buffer.size
        return state.replace(self_play_state=next_games, replay_buffer=buffer), batch, metrics

    def compute_targets(self, env: Game, state: AlphaZeroState, batch: Examples) -> SearchTargets:
        """Selects the targets that self-play stored with each position.

        Args:
            env: The game.
            state: The state before the update.
            batch: `[B]` positions.

        Returns:
            The search's move probabilities and the value targets.
        """
        return SearchTargets(batch.probabilities, batch.value)

    def compute_loss(
        self,
        env: Game,
        state: AlphaZeroState,
        inputs: LossInputs[Examples, PolicyValueOutputs, SearchTargets],
    ) -> LossResult:
        """Computes the cross-entropy over legal moves, plus the weighted squared value error.

        Args:
            env: The environment.
            state: The training state.
            inputs: The parameters, `B` examples, the network's outputs and the targets.

        Returns:
            The `[B]` losses, and metrics that are `[B]` or scalar.
        """
        outputs, targets = inputs.outputs, inputs.targets
        policy_loss = ops.masked_cross_entropy(
            outputs.action_outputs, targets.probabilities, inputs.batch.legal_actions
        )
        value_loss = (outputs.value - targets.value) ** 2
        losses = policy_loss + self.value_coef * value_loss
        return losses, {"policy_loss": policy_loss, "value_loss": value_loss}

    def update(
        self, env: Game, state: AlphaZeroState, batch: Examples, key: PRNGKey
    ) -> tuple[AlphaZeroState, Metrics]:
        """Takes `num_updates` gradient steps on equal parts of `batch`, then gates and rates."""
        if not isinstance(batch, Examples) or len(batch.value) % self.num_updates:
            raise ConfigError(
                f"batch must be prl.Examples, in num_updates={self.num_updates} parts"
            )
        gate_key, rating_key = jax.random.split(key)
        state, metrics = self._optimize(env, state, batch)
        if self.gating:
            state, gate_metrics = self._gate_network(env, state, gate_key)
            metrics |= gate_metrics
        count = state.iteration + 1
        should_rate = (count % self.rating_period == 0) | (count == 1) | (count == state.horizon)
        policy = self.policy(env, state).with_simulations(0)
        return state, metrics | game_evaluation.play_rating_matches(
            policy, self.opponents, rating_key, self.rating_games, should_rate
        )

    def _optimize(
        self, env: Game, state: AlphaZeroState, batch: Examples
    ) -> tuple[AlphaZeroState, Metrics]:
        """Takes the gradient steps, and discards them if no game has ended yet."""
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def compute_losses(params: Params, minibatch: Examples) -> LossResult:
            targets = self.compute_targets(env, state, minibatch)
            outputs = self.build_policy(env, state, params).forward(minibatch.observation)
            result = self.compute_loss(env, state, LossInputs(params, minibatch, outputs, targets))
            return validate_loss(result, len(minibatch.value))

        learner = Learner(state.params, state.optimizer_state)
        minibatches = split_minibatches(batch.replace(is_valid=None), self.num_updates)
        updated, history = scan_minibatches(compute_losses, optimizer.step, learner, minibatches)
        params, optimizer_state = optax.tree.where(batch.is_valid, updated, learner)
        metrics: Metrics = {
            name: game_evaluation.make_conditional_mean(jnp.asarray(batch.is_valid), value)
            for name, value in average_metrics(history).items()
        }
        metrics["learning_rate"] = optimizer.current_learning_rate
        return state.replace(params=params, optimizer_state=optimizer_state), metrics

    def _gate_network(
        self, env: Game, state: AlphaZeroState, key: PRNGKey
    ) -> tuple[AlphaZeroState, Metrics]:
        """Plays the latest network against the best. The loser's optimiser state is dropped."""
        should_gate = (state.iteration + 1) % self.gate_period == 0
        latest = state.params, state.optimizer_state
        candidate = self.build_policy(env, state, compute_evaluation_params(*latest))
        is_accepted, metrics = game_evaluation.play_gating_match(
            candidate,
            self.policy(env, state),
            key,
            self.gate_games,
            self.gate_threshold,
            should_gate,
        )
        best = optax.tree.where(is_accepted, latest, state.best)
        params, optimizer_state = optax.tree.where(should_gate, best, latest)
        return state.replace(
            params=params,
            optimizer_state=optimizer_state,
            best=best,
            accepted=state.accepted + is_accepted,
        ), metrics
