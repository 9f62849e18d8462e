"""Django also runs on psycopg2 and PyMySQL. It prefers the others, so a process has to choose."""

import pytest

PSYCOPG2 = 'sys.modules["psycopg"] = None  # Importing it fails, as if it were not installed.'
PYMYSQL = "import pymysql; pymysql.install_as_MySQLdb()"
CHOICES = {"psycopg": "", "psycopg2": PSYCOPG2, "pymysql": PYMYSQL}
SETTINGS = """
import sys
{choice}
from django.db.backends.signals import connection_created
from settings import *

def require_driver(connection, **kwargs):
    driver = type(connection.connection).__module__.partition(".")[0]
    assert connection.alias != "default" or driver == {driver!r}, driver

connection_created.connect(require_driver)
"""


@pytest.fixture
def driver(database):
    """Parametrize it to name another."""
    return "psycopg2" if database == "postgresql" else "pymysql"


@pytest.fixture
def project(project, driver):
    """Its processes connect through `driver`. The test's own connection is the usual one."""
    project.add_file("with_driver.py", SETTINGS.format(choice=CHOICES[driver], driver=driver))
    project.env["DJANGO_SETTINGS_MODULE"] = "with_driver"
    return project
