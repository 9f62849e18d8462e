"""Has mypy and pyright read the docs' examples, and those in examples/, as a user's code.

    python -m tests.typing.check

Each checker has to reject just the lines that end in `# wrong`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.environments import from_npm
from tests.support.tools import ROOT
from tests.typing.project import Problem, Project

PYRIGHT_VERSION = "1.1.414"

PAGES = [
    "README.md",
    "docs/quickstart.md",
    "docs/guarantees.md",
    "docs/middleware.md",
    "docs/keys.md",
    "docs/results.md",
    "docs/polling.md",
    "docs/groups.md",
    "docs/limits.md",
    "docs/monitoring.md",
    "docs/retries.md",
    "docs/routing.md",
    "docs/tasks.md",
    "docs/schedules.md",
    "docs/mail.md",
    "docs/switching.md",
    "docs/testing.md",
    "docs/databases.md",
    "docs/spark.md",
    "docs/admin.md",
    "docs/own-tables.md",
    "docs/workflows.md",
    "docs/queues.md",
    "docs/settings.md",
    "docs/payloads.md",
]
# A page whose code imports what another page's code defines.
BUILDS_ON = {"docs/admin.md": "docs/own-tables.md"}
EXAMPLES = [f"tests/typing/examples/{name}.py" for name in ("models", "right", "wrong")]

# The docs' short scripts have few annotations, reuse names, and use what `poll` returns without
# testing it for None.
MYPY = f"""
[mypy]
plugins = mypy_django_plugin.main
mypy_path = {ROOT}
cache_dir = {ROOT / ".mypy_cache" / "examples"}
follow_imports = silent
strict = True

[mypy-pages.*]
allow_untyped_defs = True
allow_untyped_calls = True
allow_redefinition = True
allow_any_generics = True
disable_error_code = union-attr, var-annotated

[mypy.plugins.django-stubs]
django_settings_module = settings
"""
PYRIGHT = {
    "typeCheckingMode": "standard",
    "executionEnvironments": [
        {"root": "pages", "extraPaths": [".", str(ROOT)], "reportOptionalMemberAccess": False},
        {"root": ".", "extraPaths": [str(ROOT)]},
    ],
}


def output_of(command, project):
    env = os.environ | {"PYTHONPATH": f"{project.folder}{os.pathsep}{ROOT}"}
    done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"{command} did not finish:\n{done.stdout}{done.stderr}")
    return done.stdout


def mypy(project):
    project.write("mypy.ini", MYPY)
    output = output_of([sys.executable, "-m", "mypy", "pages", "examples"], project)
    for path, line, message in re.findall(r"^(.+?):(?:(\d+):)? error: (.+)", output, re.M):
        yield Problem(project.source_of(path), int(line or 0), message)


def pyright(project):
    project.write("pyrightconfig.json", json.dumps(PYRIGHT))
    command = [
        *from_npm("pyright", PYRIGHT_VERSION),
        "--outputjson",
        "--pythonpath",
        sys.executable,
    ]
    for each in json.loads(output_of(command, project))["generalDiagnostics"]:
        if each["severity"] == "error":
            line = each["range"]["start"]["line"] + 1
            yield Problem(project.source_of(each["file"]), line, each["message"])


def marked_wrong():
    return {
        (path, number)
        for path in [*PAGES, *EXAMPLES]
        for number, line in enumerate((ROOT / path).read_text().splitlines(), 1)
        if line.endswith("  # wrong")
    }


def disagreements(checker, project):
    problems, wrong = set(checker(project)), marked_wrong()
    missed = wrong - {(each.path, each.line) for each in problems}
    found = [each for each in problems if (each.path, each.line) not in wrong]
    found += [Problem(path, line, "This is wrong, and was accepted.") for path, line in missed]
    return [f"{path}:{line}: {checker.__name__}: {text}" for path, line, text in sorted(found)]


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        project = Project(Path(folder).resolve())
        for page in PAGES:
            project.add_page(page, BUILDS_ON.get(page, page))
        project.add_examples(EXAMPLES)
        project.add_settings()
        reports = pool.map(disagreements, [mypy, pyright], [project] * 2)
        lines = [line for report in reports for line in report]
    passed = f"Both accept {len(PAGES)} pages, and reject the {len(marked_wrong())} wrong lines."
    print("\n".join(lines) or passed)
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main())
