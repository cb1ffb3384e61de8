"""The kinds of checkpoint that a run produces. They are stored in run directories."""

STATE = "state"  # the latest training state
POLICY = "policy"  # the latest policy
BEST = "best"  # the policy with the highest evaluation return, or that of the latest milestone

# These two are prefixes: the kind is `<prefix>-<env_steps>`.
SNAPSHOT = "snapshot"  # a policy that `snapshot_every` selects
MILESTONE = "accepted"  # the initial policy, or one for which `Agent.count_milestones` increased


def format_kind(prefix: str, env_steps: int) -> str:
    """Returns the kind of the `SNAPSHOT` or `MILESTONE` checkpoint at `env_steps`."""
    return f"{prefix}-{env_steps}"
