"""Wrappers that change an environment's actions or observations."""
