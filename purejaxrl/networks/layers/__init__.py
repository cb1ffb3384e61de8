"""Equivalents of flax layers that are tuned for training speed."""
