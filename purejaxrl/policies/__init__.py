"""Policies: pytrees that hold everything needed to act on raw observations."""
