"""The result backend of these tests."""

import os
from uuid import uuid4

from celery.backends.filesystem import FilesystemBackend


class WholeFiles(FilesystemBackend):
    """Celery's own writes a file in place, so a test that polls it can read half a result."""

    def set(self, key, value):
        draft = uuid4().hex.encode()
        super().set(draft, value)
        os.replace(self._filename(draft), self._filename(key))


def backend_in(folder):
    return f"{__name__}:WholeFiles+file://{folder}"
