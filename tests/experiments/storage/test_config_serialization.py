import functools
import json
import logging
import shlex
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import purejaxrl as prl
from purejaxrl.experiments.storage.config_deserialization import deserialize_config
from purejaxrl.experiments.storage.config_diff import diff_configs
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.sweeps import format_label

SOURCE = """
import flax.linen as nn, jax, optax
import functools, types
import purejaxrl as prl

config = types.ModuleType("config")
config.options = types.SimpleNamespace(shift=0.25, modes={"a"})

def signed(sign):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x):
            return sign * function(x)
        return wrapper
    return decorate

WEIGHT = 2.0

@signed(1)
def helper(x):
    "Weigh it."
    return x.real * WEIGHT + config.options.shift

def make_loss(power):
    def loss(terms, scale, offset=0.5):
        return scale * helper(terms.kl) ** power + offset  # a comment
    return loss

class Torso(nn.Module):
    width: int = 4
    _GAINS = jax.numpy.array([1, 2])

    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(self.width)(x))

unrelated = 1
agent = prl.PPO(
    policy_loss=jax.tree_util.Partial(make_loss(3), scale=7.0),
    torso=Torso(),
    optimizer=lambda rate: optax.adam(rate, eps=1e-5),
)
"""
HELPER_PATH = "policy_loss.function.helper"


def execute_source(source):
    """Returns the `agent` that `source` defines. As in a notebook, the code has no source file."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["agent"]


@functools.cache
def serialize_source(source):
    return json.loads(json.dumps(serialize_config(execute_source(source))))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("+ offset", "- offset", "the code of policy_loss.function has changed"),
        ("offset=0.5", "offset=0.6", "the code of policy_loss.function has changed"),
        ("* WEIGHT", "/ WEIGHT", f"the code of {HELPER_PATH}.function has changed"),
        ("signed(1)", "signed(-1)", f"{HELPER_PATH}.sign was 1 and is now -1"),
        ("0.25", "4", f"{HELPER_PATH}.function.config.options.shift was 0.25 and is now 4"),
        ('"a"', '"b"', f"{HELPER_PATH}.function.config.options.modes was ['a'] and is now ['b']"),
        ("[1, 2]", "[1, 3]", "the code of torso has changed"),
        ("= 2.0", "= 2.5", f"{HELPER_PATH}.function.WEIGHT was 2.0 and is now 2.5"),
        ("loss(3)", "loss(4)", "policy_loss.function.power was 3 and is now 4"),
        ("scale=7.0", "scale=8.0", "policy_loss.keywords.scale was 7.0 and is now 8.0"),
        ("nn.relu", "nn.tanh", "the code of torso has changed"),
        ("Torso()", "Torso(5)", "torso.width was 4 and is now 5"),
        ("1e-5", "1e-8", "the code of optimizer has changed"),
    ],
)
def test_diff_reports_change_in_user_code(old, new, message):
    saved, current = serialize_source(SOURCE), serialize_source(SOURCE.replace(old, new))
    assert list(diff_configs(saved, current)) == [message]


@pytest.mark.parametrize(
    ("old", "new"),
    [("a comment", "another"), ("\n", "\r\n\r\n"), ("unrelated", "real"), ("Weigh", "Scale")],
)
def test_fingerprint_ignores_comments_whitespace_and_unread_globals(old, new):
    assert serialize_source(SOURCE.replace(old, new)) == serialize_source(SOURCE)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("+ offset", "- offset", []),
        ("* WEIGHT", "* unrelated", []),
        ("width: int = 4", "width: int = 4\n    depth: int = 1", []),
        ("Torso()", "Torso(5)", ["torso.width was 4 and is now 5"]),
        ("loss(3)", "loss(4)", ["policy_loss.function.power was 3 and is now 4"]),
    ],
)
def test_diff_with_ignore_code_reports_only_changed_values(old, new, expected):
    current = serialize_config(execute_source(SOURCE.replace(old, new)))
    assert list(diff_configs(serialize_source(SOURCE), current, ignore_code=True)) == expected


def test_diff_compares_attributes_of_installed_object():
    def serialize_installed(**attributes):
        """Uses a standard library class in place of an installed environment class."""
        instance = shlex.shlex.__new__(shlex.shlex)
        vars(instance).update({"path": shlex.__file__, "weights": np.zeros(20)} | attributes)
        return serialize_config({"task": instance})

    saved = serialize_installed(gravity=9.8)
    assert saved["fields"]["task"]["attributes"]["path"] == "/shlex.py"
    assert not list(diff_configs(saved, serialize_installed(gravity=9.8, cached=1)))
    assert list(diff_configs(saved, serialize_installed(gravity=5))) == [
        "task.gravity was 9.8 and is now 5"
    ]
    assert len(list(diff_configs(saved, serialize_installed(weights=np.ones(20))))) == 1
    del saved["fields"]["task"]["attributes"]  # as in format 1
    assert not list(diff_configs(saved, serialize_installed(gravity=5)))


@pytest.mark.parametrize(
    "make_value", [range, Fraction, bytes, lambda x: Path(str(x)), lambda x: pd.Series(["a", x])]
)
def test_diff_compares_value_of_installed_type(make_value):
    saved = json.loads(json.dumps(serialize_config(make_value(1))))
    assert not list(diff_configs(saved, serialize_config(make_value(1))))
    assert len(list(diff_configs(saved, serialize_config(make_value(2))))) == 1


def test_serialize_config_omits_logger_attributes():
    assert serialize_config(logging.getLogger("env")) == {"type": "logging.Logger"}


def test_fingerprint_ignores_line_number_of_local_class():
    source = "def agent():\n    class Inner:\n        width: int = 4\n    return Inner"
    assert serialize_source("\n" * 300 + source) == serialize_source(source)
    assert serialize_source(source.replace("4", "5")) != serialize_source(source)


@pytest.mark.parametrize(
    "make_value",
    [
        lambda: prl.PPO(
            torso=prl.CNN((4, 8), stride=(1, 2)),
            policy_loss="kl",
            max_grad_norm=float("inf"),
            optimizer=functools.partial(optax.adamw, weight_decay=0.1),
        ),
        lambda: prl.make("DeepSea-bsuite", size=5, deterministic=False),
        lambda: prl.make("Acrobot-v1", truncation_is_terminal=True),
        lambda: prl.make("FrozenLake-misc", desc=["SF", "HG"]),
    ],
)
def test_deserialize_config_rebuilds_built_in_objects(make_value):
    original = make_value()
    config = json.loads(json.dumps(serialize_config(original), allow_nan=False))
    rebuilt = deserialize_config(config, "agent")
    assert serialize_config(rebuilt) == config
    assert all(map(jax.numpy.array_equal, jax.tree.leaves(rebuilt), jax.tree.leaves(original)))


def test_deserialize_config_rejects_wrapped_optimizer():
    with pytest.raises(prl.ConfigError, match=r"uses optax\.inject_hyperparams"):
        deserialize_config(serialize_config(optax.inject_hyperparams(optax.adam)), "agent")


def test_serialize_config_omits_default_torso_dtype():
    default_torso, bfloat16_torso = prl.MLP(), prl.MLP(dtype="bfloat16")
    assert serialize_config(default_torso)["fields"].keys() == {"sizes", "activation", "layer_norm"}
    assert format_label(default_torso) == "MLP((64, 64), tanh)"
    assert format_label(bfloat16_torso) == "MLP((64, 64), tanh, bfloat16)"
    assert deserialize_config(serialize_config(bfloat16_torso), "agent") == bfloat16_torso
