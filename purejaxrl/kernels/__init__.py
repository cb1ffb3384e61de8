"""Fused GPU kernels: Triton templates around an MLP, filled with translated JAX functions.

Names load on first use, so that Triton is imported only when a kernel is traced.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
