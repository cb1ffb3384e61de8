"""Reinforcement-learning maths on arrays, with no dependence on networks or environments.

In shapes, `T` counts time steps and `B` environments or examples. Losses are per example, and are
minimised. No function stops the gradient of an argument; pass a constant where none should flow.
"""

from purejaxrl.ops.action_values import (
    at_actions,
    categorical_projection,
    exploration_probabilities,
)
from purejaxrl.ops.continuous_control import (
    critic_ensemble_loss,
    smooth_actions,
    squashed_gaussian_sample,
)
from purejaxrl.ops.distributional import categorical_cross_entropy, categorical_td_atoms
from purejaxrl.ops.losses import clipped_surrogate, kl_penalized_surrogate, value_loss
from purejaxrl.ops.masking import dirichlet, masked_argmax, masked_cross_entropy, masked_max, select
from purejaxrl.ops.moments import Moments, compute_mean_and_variance
from purejaxrl.ops.policy_gradients import (
    actor_critic_loss,
    explained_variance,
    kl_adaptation_factor,
    standardize,
)
from purejaxrl.ops.returns import discounted_sums, gae, lambda_returns, n_step_returns, td_targets
from purejaxrl.ops.sampling import permutation, scramble

__all__ = [
    "Moments",
    "actor_critic_loss",
    "at_actions",
    "categorical_cross_entropy",
    "categorical_projection",
    "categorical_td_atoms",
    "clipped_surrogate",
    "compute_mean_and_variance",
    "critic_ensemble_loss",
    "dirichlet",
    "discounted_sums",
    "explained_variance",
    "exploration_probabilities",
    "gae",
    "kl_adaptation_factor",
    "kl_penalized_surrogate",
    "lambda_returns",
    "masked_argmax",
    "masked_cross_entropy",
    "masked_max",
    "n_step_returns",
    "permutation",
    "scramble",
    "select",
    "smooth_actions",
    "squashed_gaussian_sample",
    "standardize",
    "td_targets",
    "value_loss",
]
