"""Planning, scheduling and stepping the runs of an experiment."""
