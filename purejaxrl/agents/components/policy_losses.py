"""The policy losses that `PPO(policy_loss=...)` takes."""

from collections.abc import Callable

import jax
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl.agents.components.losses import LossResult
from purejaxrl.errors import ConfigError


class LossTerms(struct.PyTreeNode):
    """The inputs of a policy loss for a minibatch of `B` steps.

    Gradients flow through `log_prob`, `log_ratio`, `kl` and `entropy`.

    Attributes:
        log_prob: The `[B]` log probabilities of the sampled actions under the new policy.
        log_ratio: The `[B]` logs of the new probability over the old.
        kl: The `[B]` exact values of KL(old || new).
        entropy: The `[B]` entropies of the new policy. PPO adds the entropy bonus itself.
        advantage: The `[B]` advantage estimates.
        clip_eps: The `[]` clip range.
        kl_coef: The `[]` coefficient of the KL penalty, as adapted so far.
        progress: The `[]` fraction of the budget that is spent.
    """

    log_prob: Array
    log_ratio: Array
    kl: Array
    entropy: Array
    advantage: Array
    clip_eps: Array
    kl_coef: Array
    progress: Array


# Returns the `[B]` losses to minimise, or those and a dict of `[B]` or scalar extras to log.
type PolicyLoss = Callable[[LossTerms], Array | LossResult]


def clipped_loss(terms: LossTerms) -> Array:
    """Returns the `[B]` clipped surrogate losses of `ops.clipped_surrogate`."""
    return ops.clipped_surrogate(terms.log_ratio, terms.advantage, terms.clip_eps)


def kl_penalty_loss(terms: LossTerms) -> Array:
    """Returns the `[B]` KL-penalised surrogate losses of `ops.kl_penalized_surrogate`."""
    return ops.kl_penalized_surrogate(terms.log_ratio, terms.advantage, terms.kl, terms.kl_coef)


POLICY_LOSSES: dict[str, PolicyLoss] = {"clip": clipped_loss, "kl": kl_penalty_loss}


def apply_policy_loss(policy_loss: PolicyLoss, terms: LossTerms) -> LossResult:
    """Returns the `[B]` losses of `policy_loss`, and its extras as `loss/` metrics."""
    result = policy_loss(terms)
    losses, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    shape = getattr(losses, "shape", type(losses).__name__)
    if shape != terms.log_prob.shape:
        raise ConfigError(f"policy_loss must return shape [B], one loss per example, got {shape}")
    if not isinstance(extras, dict) or not jax.tree_util.all_leaves(extras.values()):
        raise ConfigError("policy_loss must return its extras as a flat dict of arrays")
    return losses, {f"loss/{name}": values for name, values in extras.items()}
