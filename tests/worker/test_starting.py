"""What the worker makes of its flags and its surroundings."""

import pytest

from django_delayqueue.models import DelayedMessage

pytestmark = pytest.mark.once

messages = DelayedMessage.objects

NOTED = 'Queue("jobs").handler(note)'


@pytest.mark.parametrize(
    ("path", "says"), [("missing/alive", "No such file"), ("app", "Is a directory")]
)
def test_a_liveness_file_that_cannot_be_written_is_refused(project, declare, path, says):
    worker = declare(NOTED).worker("--liveness-file", path)

    assert worker.wait() == 1
    assert f"Cannot write the liveness file {project.folder / path}: {says}" in worker.log


def test_a_child_is_given_the_liveness_files_whole_path(project, declare):
    declare("""
        import gc
        from django_delayqueue.worker.options import WorkerOptions

        @Queue("jobs").handler
        def handle(message):
            [options] = [each for each in gc.get_objects() if type(each) is WorkerOptions]
            record(path=options.liveness_file)
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst", "--processes", 1, "--liveness-file", "alive").wait() == 0
    assert project.records() == [{"path": str(project.folder / "alive")}]
