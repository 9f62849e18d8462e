"""A small Django project on disk, for whatever needs real processes.

with Project(folder, server.url) as project:
    project.write(QUEUES).migrate()
    project.script("from app.queues import jobs; jobs.offer(1)")
    worker = project.worker("--threads", 2).wait_until_started()
    project.wait_for_records(1)
    assert worker.stop() == 0
"""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from tests.support import records
from tests.support.databases import query
from tests.support.processes import Process
from tests.support.tools import ROOT
from tests.support.waiting import TIMEOUT, wait_until

MANAGE = """
from django.core.management import execute_from_command_line

if __name__ == "__main__":
    execute_from_command_line()
"""
SETTINGS = """
import datetime
from tests.settings import *

INSTALLED_APPS = [*INSTALLED_APPS, "app"]
"""
RECORD = "from tests.support.records import record"
SETUP = "import django; django.setup()"


class Project:
    """The test suite's settings, the database at `url`, and one more app, named `app`.

    `url` and `env` may be changed at any time, and apply to the processes started afterwards.
    """

    def __init__(self, folder, url, python=sys.executable):
        self.folder = Path(folder)
        self.url = url
        self.python = python
        self.processes = []
        self.records_path = self.add_file("records.jsonl", "")
        self.env = {
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)]),
            "PYTHONUNBUFFERED": "1",
            records.VARIABLE: str(self.records_path),
        }
        self.add_file("manage.py", MANAGE)
        self.add_file("app/__init__.py", "")
        self.write("")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def write(self, queues, *, database=None, **settings):
        """Write app/queues.py, which may call `record`, and the settings.

        `database` is merged into DATABASES["default"]. Values must survive `repr`.
        """
        self.add_file("app/queues.py", f"{RECORD}\n{dedent(queues)}")
        lines = [f"{name} = {value!r}" for name, value in settings.items()]
        lines.append(f"DATABASES['default'].update({database or {}!r})")
        self.add_file("settings.py", "\n".join([SETTINGS, *lines, ""]))
        return self

    def add_file(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(source))
        # Python would trust its cache of an earlier version of the same size and second.
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*"):
            cached.unlink()
        return path

    def migrate(self):
        """Create the tables. The `project` fixture's database has them already."""
        self.manage("migrate", timeout=300)
        return self

    def start(self, *arguments, env=None):
        """Start `python *arguments` in the project, and return its Process."""
        process = Process(
            [self.python, *arguments],
            self.folder / f"process-{len(self.processes)}.log",
            cwd=self.folder,
            env=self._environment(env),
        )
        self.processes.append(process)
        return process

    def run(self, *arguments, env=None, check=True, timeout=2 * TIMEOUT):
        """Run `python *arguments` to its end, and return its returncode, stdout and stderr."""
        done = subprocess.run(
            [self.python, *map(str, arguments)],
            cwd=self.folder,
            env=self._environment(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if check and done.returncode:
            raise ChildProcessError(
                f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
            )
        return done

    def worker(self, *flags, env=None):
        """Start `manage.py run_delayqueue_worker`, without waiting for it to be up."""
        return self.start("manage.py", "run_delayqueue_worker", *flags, env=env)

    def manage(self, *arguments, **options):
        return self.run("manage.py", *arguments, **options)

    def script(self, source, *arguments, **options):
        """Run source to its end, with Django set up and `record` at hand."""
        return self.run(*self._script(source), *arguments, **options)

    def start_script(self, source, *arguments, env=None):
        return self.start(*self._script(source), *arguments, env=env)

    def query(self, sql):
        return query(self.url, sql)

    def records(self, **facts):
        """What the processes have recorded so far, in order; with `facts`, those that match."""
        return [r for r in records.read_records(self.records_path) if facts.items() <= r.items()]

    def wait_for_records(self, count=1, timeout=TIMEOUT, **facts):
        wait_until(lambda: len(self.records(**facts)) >= count, timeout, f"{count} records {facts}")
        return self.records(**facts)

    def close(self):
        for process in self.processes:
            process.kill_all()

    def _script(self, source):
        return "-c", f"{SETUP}; {RECORD}\n{dedent(source)}"

    def _environment(self, extra):
        return os.environ | {"DATABASE_URL": self.url} | self.env | (extra or {})
