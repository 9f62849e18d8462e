"""The data pipeline. Nothing else in the app imports PySpark."""

from importlib.util import find_spec

from ..exceptions import ConfigurationError

if not (find_spec("pyspark") and find_spec("pyarrow")):
    raise ConfigurationError(
        "The pipeline needs PySpark and PyArrow: pip install 'pyspark>=4.2' 'pyarrow>=18'"
    )

from .sessions import register, session

__all__ = ["register", "session"]
