"""Experiments on the host: seeds, sweeps, comparisons, progress and run directories."""
