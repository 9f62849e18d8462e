"""The job that every contender with durable steps runs."""

from tests.benchmarks.handled import note

STEPS = 5


def add_one(value):
    return value + 1


def run_job(number, step):
    """`step(name, value)` records a call of `add_one`. Only five right results give the number."""
    value = number - STEPS
    for index in range(STEPS):
        value = step(f"step {index}", value)
    note(value)
