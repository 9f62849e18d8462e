"""A module here is a scenario, found by its name.

Its docstring is a title and then the method, both of which go into the report. `run(bench)` yields
`Figures` and `Target`s. `EXTRAS` may name extras of the package that it needs. It is imported
before they are installed and without Django set up, so it imports models inside its functions.
"""

import pkgutil
from importlib import import_module


def discover():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: import_module(f"{__name__}.{name}") for name in names}
