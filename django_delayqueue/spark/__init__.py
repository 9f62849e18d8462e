"""The data pipeline. Nothing else in the app imports PySpark.

Spark's processes unpickle data sources, and the functions that are sent to them, before Django is
set up. So only `forecast` and `statistics`, which stay on the driver, import models at the top.
"""

from importlib.util import find_spec

from ..exceptions import ConfigurationError

if not (find_spec("pyspark") and find_spec("pyarrow")):
    raise ConfigurationError(
        "The pipeline needs PySpark and PyArrow: pip install 'django-delayqueue[spark]', "
        "or [spark-platform] beside a platform's own PySpark."
    )

from . import versions  # noqa: F401 (first, because it refuses a PySpark that is too old)
from .erasure import erase
from .sessions import decrypt, register, session
from .writer import write_counts

__all__ = ["decrypt", "erase", "register", "session", "write_counts"]
