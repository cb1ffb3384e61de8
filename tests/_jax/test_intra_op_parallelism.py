import json
import os
import subprocess
import sys

SCRIPT = """
import json, jax, jax.numpy as jnp
from purejaxrl._jax.compilation import get_compiler_options

def is_partitioned(disable_parallelism):
    apply_layer = jax.jit(
        lambda inputs, kernel: jnp.tanh(jnp.sin(inputs) * kernel),
        compiler_options=get_compiler_options("cpu", disable_parallelism),
    )
    array_type = jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    hlo = apply_layer.lower(array_type, array_type).compile().as_text()
    return '"outer_dimension_partitions":["' in hlo

print(json.dumps({"default": is_partitioned(False), "disabled": is_partitioned(True)}))
"""


def test_compiler_options_disable_kernel_partitioning():
    # XLA partitions kernels only if its thread pool has several threads. The pool's size is fixed
    # when the backend starts, so a new process sets it, whatever the number of cores.
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "2"}
    is_partitioned = json.loads(
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables)
    )
    assert is_partitioned == {"default": True, "disabled": False}
