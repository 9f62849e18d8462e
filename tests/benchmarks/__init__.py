"""Benchmarks against the peers. Start them with tests/benchmarks/run."""
