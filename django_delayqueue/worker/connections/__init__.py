"""Keeping a worker's database connections usable."""
