"""An agent's methods under `jit`, with one compilation cache for all test modules.

Each function validates the agent first, so agents that differ only in traced fields share a
program.
"""

import jax
import numpy as np

KEY = jax.random.key(0)

_init = jax.jit(lambda agent, env, key: agent.init(env, key))
_collect = jax.jit(lambda agent, env, state, key: agent.collect(env, state, key))
_update = jax.jit(lambda agent, env, state, batch: agent.update(env, state, batch, KEY))


def init_state(agent, env, key=KEY):
    return _init(agent.validate(env), env, key)


def infer_state_shapes(agent, env):
    """Returns the shapes and dtypes of `init_state`, and compiles nothing."""
    return _init.eval_shape(agent.validate(env), env, KEY)


def collect_batch(agent, env, state, key=KEY):
    return _collect(agent.validate(env), env, state, key)


def update_state(agent, env, state, batch):
    return _update(agent.validate(env), env, state, batch)


def perturb_params(state, std=1.0):
    """Returns `state` with independent Gaussian noise added to `params` and `target_params`."""
    random = np.random.default_rng(0)
    params, target_params = jax.tree.map(
        lambda array: np.asarray(array) + np.float32(random.normal(0, std, array.shape)),
        (state.params, state.target_params),
    )
    return state.replace(params=params, target_params=target_params)


def apply_sgd_step(params, grads, learning_rate):
    return jax.tree.map(lambda array, grad: array - learning_rate * grad, params, grads)


def index_tree(tree, index):
    """Returns `array[index]` for each array of `tree`. NumPy indexes it, so nothing compiles."""
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)
