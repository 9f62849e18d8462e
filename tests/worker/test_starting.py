"""What the worker makes of its flags and its surroundings."""

import pytest

from django_delayqueue.models import DelayedMessage

messages = DelayedMessage.objects

NOTED = 'Queue("jobs").handler(note)'


@pytest.mark.once
@pytest.mark.parametrize(
    ("path", "says"), [("missing/alive", "No such file"), ("app", "Is a directory")]
)
def test_a_liveness_file_that_cannot_be_written_is_refused(project, declare, path, says):
    worker = declare(NOTED).worker("--liveness-file", path)

    assert worker.wait() == 1
    assert f"Cannot write the liveness file {project.folder / path}: {says}" in worker.log


@pytest.mark.once
def test_a_child_is_given_the_liveness_files_whole_path(project, declare):
    declare("""
        import gc
        from django_delayqueue.worker.options import WorkerOptions

        @Queue("jobs").handler
        def handle(message):
            gc.unfreeze()  # or get_objects() leaves out what was made at start-up
            [options] = [each for each in gc.get_objects() if type(each) is WorkerOptions]
            record(path=options.liveness_file)
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst", "--processes", 1, "--liveness-file", "alive").wait() == 0
    assert project.records() == [{"path": str(project.folder / "alive")}]


@pytest.mark.once
@pytest.mark.parametrize("logger", ["django_delayqueue", ""], ids=["ours", "root"])
def test_a_configured_log_level_is_kept(project, declare, logger):
    logging = {"version": 1, "disable_existing_loggers": False}
    logging["loggers"] = {logger: {"level": "ERROR"}}
    declare('Queue("jobs", retry=Backoff(1)).handler(lambda message: 1 / 0)', LOGGING=logging)
    messages.offer("jobs", 0)
    worker = project.worker("--burst")

    assert worker.wait() == 0
    assert "ERROR" in worker.log
    assert "INFO" not in worker.log


@pytest.mark.once
def test_on_windows_it_says_what_is_not_supported(project, declare):
    declare(f"""
        from django_delayqueue.worker.supervision import process_tree
        from django_delayqueue.worker.supervision import surroundings
        surroundings.IS_WINDOWS, process_tree.is_readable = True, lambda: False
        {NOTED}
    """)
    worker = project.worker("--burst")

    assert worker.wait() == 0
    assert "On Windows the worker is for development only" in worker.log
    assert "will be left running" in worker.log


@pytest.mark.only_on("mariadb")
def test_mysqls_own_connector_is_refused_on_mariadb(project, declare):
    worker = declare(NOTED, database={"ENGINE": "mysql.connector.django"}).worker()

    assert worker.wait() == 1
    assert "is MariaDB, but mysql.connector.django takes it for MySQL" in worker.log
