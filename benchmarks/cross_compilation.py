"""Traces and compiles programs for an NVIDIA GPU, on a machine without one."""

import re
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import triton
from jax._src import xla_bridge
from jax_triton.triton_lib import get_type_id, triton_kernel_call_p
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from purejaxrl._jax.compilation import iterate_equations

H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"
"""


def mock_gpu():
    """Returns a context manager in which the library detects an H100 as the local device."""
    device = types.SimpleNamespace(
        platform="gpu",
        client=types.SimpleNamespace(platform_version="cuda"),
        compute_capability="9.0",
    )
    return mock.patch.object(jax, "local_devices", return_value=[device])


def compile_kernels(agent, env, compute_capability):
    """Compiles the kernels of one iteration of `agent`, and returns their resources by name."""
    agent = agent.replace(kernels="triton").validate(env)
    state = jax.eval_shape(agent.init, env, jax.random.key(0))
    with mock_gpu():
        jaxpr = jax.make_jaxpr(type(agent).step)(agent, env, state)
    calls = {
        equation.params["name"]: equation
        for equation in iterate_equations(jaxpr)
        if equation.primitive is triton_kernel_call_p
    }
    return {name: compile_kernel(call, compute_capability) for name, call in calls.items()}


def compile_for_h100(function, *args):
    """Returns the optimised HLO of `function`. It needs the `offline` extra."""
    jax.devices()  # registers the CUDA plugin
    # JAX has no public way to make a compile-only GPU device.
    create_topology = xla_bridge._topology_factories["cuda"]
    topology = create_topology("h100", target_config=H100_TARGET_CONFIG, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology._make_compile_only_devices()[0])
    abstract_args = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), args
    )
    mock_capability = mock.patch("jax._src.lib.gpu_triton.get_compute_capability", return_value=90)
    with mock_gpu(), mock_capability:
        return jax.jit(function).lower(*abstract_args).compile().as_text()


def compile_kernel(call, compute_capability):
    """Compiles the kernel of the equation `call` as jax-triton does, and returns its resources."""
    kernel = call.params["fn"]
    # Arrays that are updated in place are references, in a tuple that is the first argument.
    input_types = [variable.aval for variable in call.invars]
    mutable_types = [get_type_id(x.inner_aval) for x in input_types if hasattr(x, "inner_aval")]
    other_variables = *call.invars[len(mutable_types) :], *call.outvars
    argument_types = [tuple(mutable_types)] if mutable_types else []
    argument_types += [get_type_id(variable.aval) for variable in other_variables]
    paths = [
        tuple(key.idx for key in path) for path, _ in jax.tree.leaves_with_path(argument_types)
    ]
    source = triton.compiler.ASTSource(
        kernel,
        signature=dict(zip(kernel.arg_names, argument_types, strict=False)),
        constexprs=dict(call.params["metaparams"]),
        attrs={path: [["tt.divisibility", 16]] for path in paths},
    )
    options = dict(call.params["backend_options"])
    with tempfile.TemporaryDirectory() as directory, triton.knobs.cache.scope():
        triton.knobs.cache.dir = directory
        compiled = triton.compile(source, GPUTarget("cuda", compute_capability, 32), options)
        ptx_path = Path(directory, "kernel.ptx")
        ptx_path.write_text(compiled.asm["ptx"])
        architecture = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        ptxas_path = get_ptxas(compute_capability).path
        command = [ptxas_path, "-v", f"-arch={architecture}", ptx_path, "-o", f"{ptx_path}.o"]
        report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return {
        "warps": options["num_warps"],
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
        "shared_bytes": compiled.metadata.shared,
    }
