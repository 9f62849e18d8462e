"""Servers, processes and projects for the tests and the benchmarks. None of it needs pytest."""
