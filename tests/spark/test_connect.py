"""Through a real Spark Connect server, whose client has no JVM and no SparkContext."""

import json
import os
import sys
from pathlib import Path

import pyspark
import pytest

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage
from tests.spark.support import QUICK_START, archive, in_files
from tests.support.processes import Process
from tests.support.servers import free_port

pytestmark = [pytest.mark.spark, pytest.mark.connect, pytest.mark.once]

QUEUES = """
from django_delayqueue import Queue

jobs = Queue("jobs", keep=None)
"""
WRITE_AND_READ = """
import sys
from django_delayqueue.spark import session

spark = session(remote=sys.argv[1])
rows = spark.range(2, numPartitions=1).selectExpr("id AS key", "named_struct('n', id) AS payload")
rows.write.format("delayqueue").mode("append").save(queue="jobs")
found = spark.read.format("delayqueue").load(queue="jobs").collect()
record(client=type(spark).__module__, rows=sorted([row.key, row.payload.decode()] for row in found))
"""


@pytest.fixture
def remote(project, tmp_path):
    """The URL of a server on loopback."""
    home, port = Path(pyspark.__file__).parent, free_port()
    options = QUICK_START | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.log.level": "INFO",
    }
    command = [
        home / "bin" / "spark-submit",
        *[
            "--master",
            "local[2]",
            "--class",
            "org.apache.spark.sql.connect.service.SparkConnectServer",
        ],
        *[f"--conf={name}={value}" for name, value in options.items()],
    ]
    own = {"SPARK_HOME": home, "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    env = os.environ | own | {"PYTHONPATH": project.env["PYTHONPATH"]}
    server = Process(command, tmp_path / "server.log", cwd=tmp_path, env=env)
    project.processes.append(server)
    server.wait_for_log("Spark Connect server started", timeout=300)
    return f"sc://127.0.0.1:{port}"


def test_the_source_and_every_command(project, remote, tmp_path):
    def pipeline(*arguments):
        flags = "--remote", remote, "--json"
        done = project.manage("delayqueue_pipeline", *arguments, *flags, timeout=600)
        return json.loads(done.stdout)

    jobs = Queue("jobs", keep=None)
    project.write(QUEUES).script(WRITE_AND_READ, remote, timeout=600)
    assert project.records() == [
        {"client": "pyspark.sql.connect.session", "rows": [["0", '{"n":0}'], ["1", '{"n":1}']]}
    ]

    (path := tmp_path / "a.csv").write_text(
        "key,at,name\na,2031-03-14,Zoë\nb,2031-03-15,Al\n", "utf-8"
    )
    pipeline("import", path, "--queue", "jobs")
    assert jobs.read("a").decoded_payload == {"name": "Zoë"}
    assert DelayedMessage.objects.count() == 4

    archive(30, queues=["jobs"], campaign="spring", outcome="succeeded")
    result = pipeline("run", tmp_path / "history")
    assert result["exported"] == len(in_files(tmp_path / "history")) == 30
    assert [(each["name"], each["succeeded"]) for each in result["campaigns"]] == [("spring", 30)]
