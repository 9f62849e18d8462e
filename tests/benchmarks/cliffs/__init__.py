"""The cases of the `cliffs` scenario: work for a worker, and calls that a project makes."""
