"""What .ci/run does: installs what is missing (on Debian), lints, and tests on each Django."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support import tools
from tests.support.environments import (
    EXTRAS,
    GROUPS,
    find_python,
    from_conda_forge,
    succeeds,
    suite_environment,
)

# Python, Django and the arguments of tests/run. Every test on every database and every Django
# would take hours, so PostgreSQL gets the whole suite on the newest Django, and MySQL most of it on
# the lowest. The core runs on each driver with both, since Django and the drivers write much of its
# SQL. The newest Django has Debian's PostgreSQL, and the rest this one.
NEW_POSTGRESQL = "18"
SLIM = "--without spark,browser"
CORE = (
    "tests/core tests/lifecycle tests/test_checks.py tests/test_schema.py "
    "tests/worker/test_delivery.py"
)
BULK_WRITES = " ".join(f"tests/spark/test_{name}.py" for name in ("staging", "races", "memory"))
COSTLY = "faults benchmarks test_packaging.py test_example.py test_docs.py recipes/test_wagtail.py"
CHEAP = " ".join(["--brief postgresql", *[f"--ignore tests/{path}" for path in COSTLY.split()]])
NEWEST = ("3.13", "6.1", "--databases sqlite,postgresql,mariadb --brief sqlite,mariadb")
OTHERS = [
    ("3.11", "lowest", f"{SLIM},once --databases mysql"),
    ("3.11", "lowest", "--without browser,readstream,connect --databases sqlite tests/spark"),
    ("3.11", "lowest", f"{SLIM} --databases postgresql -m 'once or only_on' {CHEAP}"),
    ("3.11", "lowest", f"{SLIM} --databases sqlite,postgresql {CORE}"),
    ("3.12", "6.0", f"{SLIM} --databases sqlite tests/core tests/lifecycle tests/task_backend"),
    ("3.13", "6.1", f"--without browser,once --databases mysql {CORE} {BULK_WRITES}"),
    ("3.13", "6.1", "--without spark,once --databases mysql -m browser tests/admin"),
]

# These have no suffix, so ruff must be told about them.
SCRIPTS = "tests/run tests/benchmarks/run example_project/run"
CHECKS = [
    f"ruff check . {SCRIPTS}",
    f"ruff format --check . {SCRIPTS}",
    "mypy",
    "python -m tests.typing.check",
    "lint-imports",
    "python -m django makemigrations --check --dry-run --settings tests.settings",
]


def install_debian_packages():
    present = {
        "postgresql": tools.postgres(),
        "mariadb-server": tools.mariadbd(),
        "libmariadb-dev": succeeds("pkg-config", "--exists", "libmariadb"),
        "pgbouncer": tools.pgbouncer(),
        "chromium": tools.chromium(),
        "default-jre-headless": tools.java(),
        "procps": shutil.which("ps"),
        **{program: shutil.which(program) for program in ("gcc", "git", "pkg-config")},
    }
    if absent := [package for package, found in present.items() if not found]:
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--no-install-recommends", *absent], check=True)


def new_postgresql():
    """The folder of its programs."""
    name = f"postgresql{NEW_POSTGRESQL}"
    folder = tools.CACHE / name / "bin"
    if (folder / "postgres").exists():
        return folder
    return from_conda_forge(name, f"postgresql={NEW_POSTGRESQL}")


def step(title, command, log=sys.stdout, env=None):
    """Run a command, and return whether it passed with a line that says so."""
    print(f"\n### {title}", file=log, flush=True)
    start = time.monotonic()
    passed = subprocess.call(command, stdout=log, stderr=log, env=env) == 0
    return passed, f"{'ok' if passed else 'FAILED':<7}{time.monotonic() - start:4.0f} s  {title}"


def checks():
    python, django, _ = NEWEST
    environment = suite_environment(python, django, find_python(python))
    environment.install([*GROUPS["lint"], *EXTRAS["spark"]])
    for check in CHECKS:
        program, *arguments = check.split()
        yield step(check, [environment.python.with_name(program), *arguments])


def run_suite(python, django, arguments, log=sys.stdout, env=None):
    command = [find_python(python), "tests/run", "--complete", "--django", django]
    title = f"Python {python}, Django {django}: {arguments}"
    return step(title, command + shlex.split(arguments), log, env)


def run_suite_aside(suite, env):
    """Keep its output back, so that it does not mix with that of the runs beside it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        result = run_suite(*suite, log, env)
        log.seek(0)
        return result, log.read()


def checks_and_tests():
    """The other runs go on beside the newest, two at a time, since they spend time waiting."""
    env = os.environ | {"POSTGRESQL_BIN": str(new_postgresql())}
    for python, _, _ in OTHERS:
        find_python(python)  # It may install that Python, which two runs must not do at once.
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(run_suite_aside, suite, env) for suite in OTHERS]
        yield from checks()
        yield run_suite(*NEWEST)
        for other in others:
            result, output = other.result()
            print(output)
            yield result


def main():
    os.chdir(tools.ROOT)
    os.environ["CI"] = "1"
    os.environ.pop("DATABASE_URL", None)
    install_debian_packages()
    if not tools.mysqld():
        from_conda_forge("mysql", "mysql-server=8.4")
    passed, lines = zip(*checks_and_tests(), strict=True)
    print("\n### Summary", *lines, sep="\n")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
