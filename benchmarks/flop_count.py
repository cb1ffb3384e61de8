"""Counts the FLOPs of an agent's matrix multiplications and convolutions, for roofline bounds."""

import math

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from purejaxrl import training


def count_flops_per_step(agent, env):
    """Returns the FLOPs per environment step of one traced iteration, after the warmup."""
    agent = agent.validate(env)
    state = jax.eval_shape(agent.init, env, jax.random.key(0))
    jaxpr = training.run_iteration.trace(agent, env, state).jaxpr.jaxpr
    live_jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    # The outer conditional ends the warmup, and the inner one is TD3's delayed actor update.
    branch_frequencies = [1, 1 / getattr(agent, "policy_delay", 1)]
    return _count_jaxpr_flops(live_jaxpr, branch_frequencies) / agent.steps_per_iteration


def _count_jaxpr_flops(jaxpr, branch_frequencies):
    """Returns the FLOPs of `jaxpr`, weighting a `cond` at depth i by `branch_frequencies[i]`."""
    return sum(_count_equation_flops(equation, branch_frequencies) for equation in jaxpr.eqns)


def _count_equation_flops(equation, branch_frequencies):
    primitive, params = equation.primitive.name, equation.params
    if primitive == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
        return 2 * equation.outvars[0].aval.size * contracted_size
    if primitive == "conv_general_dilated":
        kernel, feature_axis = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
        return 2 * equation.outvars[0].aval.size * kernel.size / kernel.shape[feature_axis]
    if primitive == "cond" and params.get("branches_platforms"):
        # The last branch is the platform-independent default.
        return _count_jaxpr_flops(params["branches"][-1].jaxpr, branch_frequencies)
    if primitive == "cond":
        frequency, *nested_frequencies = branch_frequencies or [1]
        return frequency * max(
            _count_jaxpr_flops(branch.jaxpr, nested_frequencies) for branch in params["branches"]
        )
    trip_count = params.get("length", 1)  # a loop with a dynamic trip count is counted once
    return trip_count * sum(
        _count_jaxpr_flops(jaxpr, branch_frequencies) for jaxpr in core.jaxprs_in_params(params)
    )
