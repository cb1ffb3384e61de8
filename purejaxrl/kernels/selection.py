"""Chooses a kernel or XLA from an agent's `kernels` field, without importing Triton for XLA."""

import importlib.util
import logging
import os
from collections.abc import Callable

import flax.linen as nn
import jax

from purejaxrl._jax.compilation import get_compute_capability, get_target_device
from purejaxrl.errors import ConfigError, import_extra
from purejaxrl.kernels.networks import find_perceptrons
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.translation import UnsupportedError
from purejaxrl.type_aliases import Params

MIN_COMPUTE_CAPABILITY = 8.0  # the first with TF32 tensor cores
# The compute capabilities on which `make test-gpu` has verified that the kernels are correct, and
# faster than XLA.
VERIFIED_COMPUTE_CAPABILITIES: tuple[float, ...] = ()

_logger = logging.getLogger(__package__)


def select_implementation[Result](
    mode: str,
    network: nn.Module,
    params: Params,
    use_kernel: Callable[[ParameterLayout], Result],
    use_xla: Callable[[], Result],
    is_required: bool = True,
) -> Result:
    """Computes one stage of an iteration with a kernel or with XLA.

    Args:
        mode: "xla", "triton" or "auto".
        network: The network that the stage applies.
        params: All trainable parameters, including any that are outside `network`.
        use_kernel: The stage as a kernel. It may raise `UnsupportedError`.
        use_xla: The same stage in plain JAX.
        is_required: Whether "triton" raises if `use_kernel` does, rather than using XLA.

    Returns:
        The result of `use_kernel` or of `use_xla`.

    Raises:
        ConfigError: If `mode` is "triton", and the device, the network or a required stage is
            unsupported.
    """
    if mode == "xla" or (mode == "auto" and not _is_device_verified()):
        return use_xla()
    layout = None
    try:
        _check_configuration()
        layout = ParameterLayout(params, find_perceptrons(network))
        if mode == "triton":
            _check_device()
            return use_kernel(layout)
        # The caller may still lower this for another platform, or commit its inputs to a CPU.
        return jax.lax.platform_dependent(cuda=lambda: use_kernel(layout), default=use_xla)
    except UnsupportedError as error:
        if mode == "triton" and (is_required or layout is None):
            raise ConfigError(f'kernels="triton" cannot be used: {error}') from error
        _logger.info("Using XLA in place of a kernel: %s", error)
    return use_xla()


def _is_device_verified() -> bool:
    is_verified = get_compute_capability() in VERIFIED_COMPUTE_CAPABILITIES
    return is_verified and importlib.util.find_spec("jax_triton") is not None


def _check_device() -> None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted and (get_compute_capability() or 0) < MIN_COMPUTE_CAPABILITY:
        raise ConfigError(
            f'kernels="triton" needs an NVIDIA GPU of compute capability {MIN_COMPUTE_CAPABILITY} '
            f'or later, and the device is {get_target_device().device_kind}; use kernels="auto"'
        )
    import_extra("jax_triton", "cuda")


def _check_configuration() -> None:
    if jax.config.jax_enable_x64:
        raise UnsupportedError("jax_enable_x64 is on, and the kernels compute in 32 bits")
    mesh = jax.sharding.get_abstract_mesh()
    if set(mesh.axis_names) - set(mesh.manual_axes):
        raise UnsupportedError("data_parallel, or another mesh, splits arrays over devices")
