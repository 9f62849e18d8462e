"""Where the programs that tests need are, and how to get those that are missing."""

import os
import shutil
import subprocess
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Programs from conda-forge, shared by all checkouts. Under root PostgreSQL runs as `nobody`, who
# cannot read root's home.
CACHE = (Path("/var/cache") if os.geteuid() == 0 else Path.home() / ".cache") / "django-delayqueue"


def candidates(program, variable, *folders):
    """Each copy of a program: in the folder that a variable names, on PATH, then in `folders`."""
    places = [os.environ.get(variable), *os.get_exec_path(), *folders]
    found = (shutil.which(program, path=str(place)) for place in places if place)
    return [Path(path) for path in found if path]


def first(paths):
    return next(iter(paths), None)


def postgres():
    debian = Path("/usr/lib/postgresql").glob("*/bin")
    newest_first = sorted(debian, key=lambda folder: -float(folder.parent.name))
    return first(candidates("postgres", "POSTGRESQL_BIN", *newest_first))


def mariadbd():
    return first(candidates("mariadbd", "MARIADB_BIN", "/usr/sbin"))


@cache
def mysqld():
    # MariaDB installs a mysqld too.
    copies = candidates("mysqld", "MYSQL_BIN", "/usr/sbin", CACHE / "mysql" / "bin")
    return first(p for p in copies if b"MariaDB" not in subprocess.check_output([p, "--version"]))


def pgbouncer():
    return first(candidates("pgbouncer", "PGBOUNCER_BIN", "/usr/sbin"))


def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return first(path for name in names for path in candidates(name, "CHROMIUM_BIN"))


def java():
    home = os.environ.get("JAVA_HOME")
    return shutil.which("java", path=f"{home}/bin" if home else None)


def module(name):
    return lambda: find_spec(name)


def has_no_older_spark():
    return not find_spec("pyspark") or not metadata.version("pyspark").startswith(("4.0.", "4.1."))


MYSQLCLIENT = (
    module("MySQLdb"),
    "mysqlclient: apt install gcc pkg-config libmariadb-dev, so that pip can build it",
)
REQUIREMENTS = {
    "sqlite": [],
    "postgresql": [
        (postgres, "the server: apt install postgresql, or set POSTGRESQL_BIN"),
        (module("psycopg"), "psycopg: pip install 'psycopg[binary]'"),
    ],
    "mariadb": [
        (mariadbd, "the server: apt install mariadb-server, or set MARIADB_BIN"),
        MYSQLCLIENT,
    ],
    "mysql": [
        (
            mysqld,
            f"the server: micromamba create -p {CACHE}/mysql -c conda-forge mysql-server=8.4, "
            "or set MYSQL_BIN",
        ),
        MYSQLCLIENT,
    ],
    "pgbouncer": [(pgbouncer, "PgBouncer: apt install pgbouncer, or set PGBOUNCER_BIN")],
    "spark": [
        (java, "Java 17 or later: apt install default-jre-headless, or set JAVA_HOME"),
        (module("pyspark"), "PySpark: pip install '.[spark]'"),
    ],
    "readstream": [(has_no_older_spark, "Spark 4.2 or later: pip install --upgrade pyspark")],
    "connect": [(module("grpc_status"), "Spark Connect's client: pip install 'pyspark[connect]'")],
    "browser": [
        (chromium, "Chromium: apt install chromium, or set CHROMIUM_BIN"),
        (module("playwright"), "Playwright: pip install playwright"),
    ],
}
FEATURES = ("pgbouncer", "spark", "readstream", "connect", "browser")


def missing(name):
    """What a database or a feature lacks on this machine, each with the way to get it."""
    return [advice for find, advice in REQUIREMENTS[name] if not find()]
