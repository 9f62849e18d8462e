import shutil

from tests.support.tools import ROOT


def copy_checkout(target):
    """Copy what a fresh clone would hold if the working tree were committed."""
    local = [".git", ".venv*", ".*_cache", ".hypothesis", "__pycache__", "*.sqlite3*", "dist"]
    return shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(*local))
