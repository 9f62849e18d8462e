"""How a process tells a test what happened in it: JSON lines, appended to one file."""

import json
import os

VARIABLE = "DELAYQUEUE_TEST_RECORDS"


def record(**facts):
    # One unbuffered append, so that lines neither interleave nor die with a killed process.
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(json.dumps(facts, default=str).encode() + b"\n")


def read_records(path):
    *whole_lines, _being_written = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in whole_lines]
