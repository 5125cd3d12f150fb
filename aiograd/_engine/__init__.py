"""Runs backward passes: the state machine, the executors, the commit. It knows no op."""
