"""The lock that keeps a second export out."""

from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from django.db import connection
from django.db.backends.signals import connection_created

from django_delayqueue.db.mutex import mutex
from django_delayqueue.exceptions import ConfigurationError
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

on_servers = pytest.mark.only_on("postgresql", "mariadb", "mysql")


@pytest.fixture
def configured():
    """Makes a connection to the test's database with other settings."""
    with ExitStack() as stack:

        def make(options=None, **settings):
            other = stack.enter_context(closing(connection.copy()))
            other.settings_dict.update(settings)
            other.settings_dict["OPTIONS"].update(options or {})
            return other

        yield make


def is_free(using=connection, name="job"):
    with mutex(using, name) as lock:
        return lock is not None


def run(using, sql):
    with using.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def session_of(using):
    function = "pg_backend_pid" if using.vendor == "postgresql" else "CONNECTION_ID"
    return run(using, f"SELECT {function}()")


def wait_for_the_end_of(session):
    if connection.vendor == "postgresql":
        sql = f"SELECT count(*) FROM pg_stat_activity WHERE pid = {session}"
    else:
        sql = f"SELECT count(*) FROM information_schema.processlist WHERE id = {session}"
    # Outside the test's transaction, in which PostgreSQL would keep showing the same sessions.
    with closing(connection.copy()) as watcher:
        wait_until(lambda: not run(watcher, sql))


def test_one_holder_at_a_time():
    with mutex(connection, "job") as lock:
        assert not is_free()
        assert is_free(name="other")
        assert lock.is_held()
        assert not is_free()
    with pytest.raises(ZeroDivisionError), mutex(connection, "job") as lock:
        assert lock.is_held() / 0
    assert is_free()


@on_servers
@pytest.mark.parametrize("autocommit", [True, False])
def test_it_outlasts_the_servers_timeouts(configured, database, autocommit):
    if database == "postgresql":
        names = ["idle_in_transaction_session_timeout", "idle_session_timeout"]
        names += ["transaction_timeout"] * (connection.pg_version >= 170000)
        options = {"options": " ".join(f"-c {name}=1s" for name in names)}
    else:
        names = ["wait_timeout"] + ["idle_transaction_timeout"] * (database == "mariadb")
        options = {"init_command": "SET " + ", ".join(f"{name} = 1" for name in names)}
    with mutex(configured(options, AUTOCOMMIT=autocommit), "job") as lock:
        # A younger session with the same settings shows when the time is up.
        wait_for_the_end_of(session_of(configured(options)))
        assert not is_free()
        assert lock.is_held()


@on_servers
def test_a_lost_connection_is_noticed_and_hides_no_other_error(database):
    kill = "SELECT pg_terminate_backend({})" if database == "postgresql" else "KILL {}"

    def job():
        with mutex(connection, "job") as lock:
            session = session_of(lock.own)
            run(connection, kill.format(session))
            wait_for_the_end_of(session)
            with mutex(connection, "job") as theirs:
                assert [theirs.is_held(), lock.is_held(), lock.is_held()] == [True, False, False]
            raise LookupError("the job's own")

    with pytest.raises(LookupError, match="the job's own"):
        job()


@on_servers
def test_it_is_the_same_lock_however_the_settings_name_the_database(configured, database):
    option = "dbname" if database == "postgresql" else "database"
    unnamed = configured({option: connection.settings_dict["NAME"]}, NAME="not this one")
    with mutex(unnamed, "job"):
        assert not is_free()


@pytest.mark.only_on("postgresql")
def test_it_leaves_the_pool_to_the_job(configured):
    pooled = configured({"pool": {"min_size": 1, "max_size": 1, "timeout": 20}})
    try:
        with mutex(pooled, "job") as lock:
            assert run(pooled, "SELECT 1") == 1
            assert lock.is_held()
    finally:
        pooled.close()
        pooled.close_pool()


@pytest.mark.only_on("mariadb", "mysql")
@pytest.mark.parametrize(
    ("code", "text"),
    [
        (1235, "This version of MariaDB doesn't yet support 'GET_LOCK in cluster (WSREP_ON=ON)'"),
        (1105, "Percona-XtraDB-Cluster prohibits use of GET_LOCK with pxc_strict_mode = ENFORCING"),
    ],
    ids=["galera", "percona"],
)
def test_a_cluster_that_refuses_the_lock_is_named(code, text):
    def refuse(execute, sql, params, *rest):
        if "GET_LOCK" in sql:
            sql, params = f"SIGNAL SQLSTATE '42000' SET MYSQL_ERRNO={code}, MESSAGE_TEXT=%s", [text]
        return execute(sql, params, *rest)

    def as_a_cluster(connection, **_):
        connection.execute_wrappers.append(refuse)

    connection_created.connect(as_a_cluster)
    try:
        with pytest.raises(ConfigurationError, match=r"needs GET_LOCK.*Galera"):
            is_free()
    finally:
        connection_created.disconnect(as_a_cluster)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(
    "name",
    ["file:{}/a%20b.db?mode=rw", "file:a b.db?cache=private", "a b.db", "link.db", "sub/../a b.db"],
)
def test_every_name_of_a_file_gives_one_lock(configured, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("a b.db").touch()
    Path("link.db").symlink_to("a b.db")
    Path("sub").mkdir()
    with mutex(configured(NAME=name.format(tmp_path)), "job"):
        assert not is_free(configured(NAME=tmp_path / "a b.db"))
    assert [path.name for path in tmp_path.glob("*-job")] == ["a b.db-job"]


@pytest.mark.only_on("sqlite")
def test_a_removed_file_is_noticed(configured, tmp_path):
    using = configured(NAME=tmp_path / "db")
    with mutex(using, "job") as lock:
        (tmp_path / "db-job").unlink()
        assert not lock.is_held()
        assert is_free(using)
        assert not lock.is_held()


@pytest.mark.only_on("sqlite")
def test_a_database_in_memory_is_refused(configured):
    using = configured(NAME=":memory:")
    with pytest.raises(ConfigurationError, match="in memory"):
        is_free(using)
    using.connection.close()
