"""Throwaway database servers on free loopback ports.

with PostgreSQL() as server:
    ...  # use server.url
    server.crash()
    server.start()  # the same port and data
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import tools
from tests.support.databases import query
from tests.support.processes import Process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """`durable=False` trades surviving a crash for speed. `options` are the server's own."""

    name: str
    url: str
    defaults = {}
    not_durable = {}
    stop_signal = signal.SIGTERM
    refuses_root = False

    def __init__(self, *, durable=True, **options):
        if lacking := tools.missing(self.name):
            raise FileNotFoundError(f"{self.name} needs {'; and '.join(lacking)}")
        self.options = self.defaults | ({} if durable else self.not_durable) | options
        self.port = free_port()
        self.folder = None
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.remove()
            raise

    def __exit__(self, *exception):
        self.remove()

    def start(self):
        """Start, or start again on the same port and data, and wait until queries are answered."""
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix=f"delayqueue-{self.name}-"))
            if account := self._account():
                os.chown(self.folder, account["user"], account["group"])
            self.initialize()
        log = self.folder / "log"
        self.process = Process(self.command(), log, cwd=self.folder, **self._account())
        self.process.wait_for(self._answers, timeout=180, what=f"{self.name} to answer")
        return self

    def stop(self):
        """Shut down cleanly, and keep the data."""
        self.process.signal(self.stop_signal)
        self.process.wait()

    def crash(self):
        """kill -9 every process of the server, and keep the data."""
        self.process.kill_all()

    def restart(self):
        self.stop()
        return self.start()

    def remove(self):
        """End the server and delete its data."""
        if self.process:
            self.discard()
        if self.folder:
            shutil.rmtree(self.folder)
        self.folder = self.process = None

    def discard(self):
        self.crash()

    def initialize(self):
        raise NotImplementedError

    def command(self):
        raise NotImplementedError

    def _run(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, **self._account()
        )
        if done.returncode:
            raise ChildProcessError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")

    def _flags(self):
        return [f"--{name}={value}" for name, value in self.options.items()]

    def _account(self):
        if not (self.refuses_root and os.geteuid() == 0):
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _answers(self):
        try:
            return query(self.url, "SELECT 1")
        except Exception as error:
            # Each driver has a class of its own under this name.
            if type(error).__name__ != "OperationalError":
                raise
            return False


class PostgreSQL(Server):
    name = "postgresql"
    defaults = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
    not_durable = {"fsync": "off", "synchronous_commit": "off", "full_page_writes": "off"}
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave.
    refuses_root = True

    @property
    def url(self):
        return f"postgres://postgres@127.0.0.1:{self.port}/postgres"

    def initialize(self):
        initdb = tools.postgres().resolve().with_name("initdb")
        self._run(initdb, "-Ddata", "-Upostgres", "-Atrust", "-EUTF8", "--no-locale", "--no-sync")

    def command(self):
        return [tools.postgres(), "-Ddata", f"--port={self.port}", *self._flags()]

    def discard(self):
        self.stop()  # A killed server would leave its shared memory behind.


class InnoDB(Server):
    defaults = {"bind_address": "127.0.0.1", "character_set_server": "utf8mb4"}
    not_durable = {"innodb_flush_log_at_trx_commit": 0, "innodb_doublewrite": 0}

    @property
    def url(self):
        return f"mysql://root@127.0.0.1:{self.port}/delayqueue"

    def _basics(self):
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        return ["--no-defaults", f"--datadir={self.folder}/data", *as_root]

    def _serve(self, program):
        script = self.folder / "init.sql"
        script.write_text("CREATE DATABASE IF NOT EXISTS delayqueue;\n")
        places = [f"--port={self.port}", f"--socket={self.folder}/socket", f"--init-file={script}"]
        return [program, *self._basics(), f"--tmpdir={self.folder}", *places, *self._flags()]


class MariaDB(InnoDB):
    name = "mariadb"
    not_durable = InnoDB.not_durable | {"debug_no_sync": 1}

    def initialize(self):
        install = tools.mariadbd().parents[1] / "bin" / "mariadb-install-db"
        self._run(install, *self._basics(), "--auth-root-authentication-method=normal")

    def command(self):
        return self._serve(tools.mariadbd())


class MySQL(InnoDB):
    name = "mysql"
    defaults = InnoDB.defaults | {"mysqlx": "OFF"}
    not_durable = InnoDB.not_durable | {"skip_log_bin": 1, "innodb_flush_method": "nosync"}

    def initialize(self):
        self._run(tools.mysqld(), *self._basics(), "--initialize-insecure", *self._flags())

    def command(self):
        return self._serve(tools.mysqld())


class PgBouncer(Server):
    """A pooler in transaction mode, in front of the PostgreSQL database at `target`."""

    name = "pgbouncer"
    defaults = {
        "listen_addr": "127.0.0.1",
        "unix_socket_dir": "",
        "auth_type": "any",
        "pool_mode": "transaction",
    }
    refuses_root = True

    def __init__(self, target, **options):
        super().__init__(**options)
        self.target = urlsplit(target)
        self.url = f"postgres://{self.target.username}@127.0.0.1:{self.port}{self.target.path}"

    def initialize(self):
        to = self.target
        route = f"* = host={to.hostname} port={to.port or 5432} user={to.username}"
        if to.password:
            route += f" password={to.password}"
        options = [f"{name} = {value}" for name, value in self.options.items()]
        lines = ["[databases]", route, "[pgbouncer]", f"listen_port = {self.port}", *options]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def command(self):
        return [tools.pgbouncer(), "pgbouncer.ini"]


SERVERS = {server.name: server for server in (PostgreSQL, MariaDB, MySQL)}
