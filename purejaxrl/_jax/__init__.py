"""Every use of an unstable JAX or XLA interface, and nothing else."""
