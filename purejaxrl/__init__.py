"""Reinforcement learning as pure JAX functions.

Names load on first use, so that importing the package is instant and starts no JAX backend.
"""

import os

import lazy_loader

from purejaxrl.slurm import get_device_variables

# Now, because a program calls `jax.distributed.initialize` before anything else in this package.
os.environ.update(get_device_variables(os.environ))

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
