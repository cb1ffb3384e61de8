"""Runs environments written for gymnax 0.x through the interface of gymnax 1.x."""
