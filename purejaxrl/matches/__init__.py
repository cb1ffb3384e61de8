"""Matches that run on the host: between players, against GTP engines, and in the terminal."""
