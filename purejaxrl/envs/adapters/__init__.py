"""Adapters from other libraries' environments to the `Env` interface."""
