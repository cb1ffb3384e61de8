"""The side effects of importing the package. `make test-package` checks its installation."""

import subprocess
import sys

HELP_SCRIPT = """
import sys, purejaxrl, purejaxrl.cli
purejaxrl.cli.main(["--help"]), purejaxrl.cli.main(["list"])
assert not {"jax", "numpy"} & set(sys.modules)
"""
IMPORT_SCRIPT = """
import purejaxrl as prl, purejaxrl.cli.train_commands, jax
prl.PPO(torso=prl.CNN()), prl.run, prl.train, prl.compare, prl.preset
jax.config.update("jax_num_cpu_devices", 3)  # raises an error if a backend has started
assert jax.device_count("cpu") == 3

import sys
env = prl.make("Pong-misc")
unused = {"distrax", "gymnasium", "matplotlib", "pandas", "seaborn", "xarray"}
assert not unused & set(sys.modules), unused & set(sys.modules)
assert env.simulator.render(env.reset(jax.random.key(0))[0], env.params).get_array().any()
from gymnax.environments import spaces
assert spaces.gymnax_space_to_gym_space(spaces.Discrete(3)).n == 3
"""


def test_import_help_and_list_do_not_load_jax():
    subprocess.run([sys.executable, "-c", HELP_SCRIPT], check=True)


def test_import_defers_backend_and_large_libraries():
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], check=True)
