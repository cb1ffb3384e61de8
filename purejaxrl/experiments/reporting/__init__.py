"""Progress and metric output while an experiment trains."""
