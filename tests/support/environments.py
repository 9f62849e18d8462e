"""Pythons and virtual environments, made on demand. Needs only the standard library."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from tests.support import tools
from tests.support.tools import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
GROUPS = PYPROJECT["dependency-groups"]
IS_OPTIMISED = "import sysconfig; assert 'optimizations' in sysconfig.get_config_var('CONFIG_ARGS')"


def succeeds(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def from_conda_forge(name, package):
    prefix = tools.CACHE / name
    if not shutil.which("micromamba"):
        sys.exit(f"Install {package}, or install micromamba so that it can be fetched.")
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", package], check=True)
    return prefix / "bin"


def from_npm(package, version):
    """The command that runs a package's program. Node comes from conda-forge if there is none."""
    prefix = tools.CACHE / f"{package}{version}"
    found = tools.first(tools.candidates("npm", "NODE_BIN", tools.CACHE / "nodejs" / "bin"))
    folder = found.parent if found else from_conda_forge("nodejs", "nodejs")
    with_node = ["env", f"PATH={folder}{os.pathsep}{os.environ['PATH']}"]
    program = prefix / "node_modules" / ".bin" / package
    if not program.exists():
        install = ["npm", "install", "--silent", "--prefix", prefix, f"{package}@{version}"]
        subprocess.run([*with_node, *install], check=True)
    return [*with_node, program]


def find_python(version):
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*pyenv.glob(f"versions/{version}.*/bin"), tools.CACHE / name / "bin"]
    # A pyenv shim exists for every version, but runs only for the selected one.
    copies = tools.candidates(name, "PYTHON_BIN", *folders)
    working = [path for path in copies if succeeds(path, "-c", "import ensurepip")]
    # pyenv builds Python without its optimisations, and the tests then take a third longer.
    if working and shutil.which("micromamba"):
        working = [path for path in working if succeeds(path, "-c", IS_OPTIMISED)]
    return tools.first(working) or from_conda_forge(name, f"python={version}") / name


def lowest(requirement):
    """`Django>=5.2,<6.2` becomes `Django==5.2`, which is 5.2.0."""
    return re.sub(r">=([^,]+).*", r"==\1", requirement)


class Environment:
    def __init__(self, name, base_python=sys.executable, *, at_lowest=False):
        self.at_lowest = at_lowest
        self.folder = ROOT / ".venvs" / name
        self.python = self.folder / "bin" / "python"
        self._installed = self.folder / "installed.txt"
        with self._locked():
            if not self._installed.exists():
                subprocess.run([base_python, "-m", "venv", "--clear", self.folder], check=True)
                self._installed.touch()

    def install(self, requirements, *, optional=False):
        """Install what was not installed before. A failure is fatal unless `optional`."""
        if self.at_lowest:
            requirements = [lowest(each) for each in requirements]
        with self._locked():
            if not set(requirements) <= set(self._installed.read_text().splitlines()):
                self._pip_install(requirements, optional)

    @contextmanager
    def _locked(self):
        """Runs that go on at the same time take turns to change the environment."""
        self.folder.parent.mkdir(exist_ok=True)
        with Path(f"{self.folder}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _pip_install(self, requirements, optional):
        print(f"Installing into {self.folder.relative_to(ROOT)}:", *requirements, flush=True)
        pip = [self.python, "-m", "pip", "install", "--quiet", *requirements]
        done = subprocess.run(pip, capture_output=True, text=True)
        if done.returncode == 0:
            with self._installed.open("a") as file:
                print(*requirements, sep="\n", file=file)
        elif optional:
            print(f"Going on without it:\n{done.stderr[-1500:]}", flush=True)
        else:
            sys.exit(f"pip failed:\n{done.stdout}{done.stderr}")


def suite_environment(python_version, django, base_python=sys.executable):
    """An environment with all that the test suite cannot do without.

    `django` is a release series, or "lowest" for the lower bound of everything in pyproject.toml.
    """
    at_lowest = django == "lowest"
    name = f"python{python_version}-{django if at_lowest else f'django{django}'}"
    environment = Environment(name, base_python, at_lowest=at_lowest)
    series = [] if at_lowest else [f"Django=={django}.*"]
    names = "celery", "cryptography", "postgres", "prometheus", "opentelemetry", "sentry", "tasks"
    extras = [each for name in names for each in EXTRAS[name]]
    environment.install([*series, *DEPENDENCIES, *extras, *GROUPS["test"]])
    return environment
