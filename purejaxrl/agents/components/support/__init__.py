"""C51's support: its bounds, and the refit of the networks when they change."""
