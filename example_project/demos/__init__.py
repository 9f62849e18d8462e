"""Each module here that has no underscore in front is a command of example_project/run.

It may list, as `EXTRAS = [...]`, the extras of django-delayqueue that are to be installed for it.
"""
