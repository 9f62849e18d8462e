"""Runs one handler and returns its results. The worker and `testing.drain` share it."""
