"""PgQueuer on asyncpg and uvloop, its fastest pair. Run as a module, this installs its tables."""

import json
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import asyncpg
import uvloop
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver
from pgqueuer.queries import Queries

from tests.benchmarks.handled import note


async def connect():
    return AsyncpgDriver(await asyncpg.connect(os.environ["DATABASE_URL"]))


@asynccontextmanager
async def consumer():
    queuer = PgQueuer(await connect())

    @queuer.entrypoint("jobs")
    async def handle(job):
        note(json.loads(job.payload)["number"])

    yield queuer


def with_queries(function):
    async def run(*arguments):
        await function(Queries(await connect()), *arguments)

    return lambda *arguments: uvloop.run(run(*arguments))


def encode(number):
    return json.dumps({"number": number}).encode()


@with_queries
async def offer_each(queries, messages):
    for number, at in messages:
        await queries.enqueue("jobs", encode(number), execute_after=at and at - datetime.now(UTC))


@with_queries
async def offer_batches(queries, batches):
    for numbers in batches:
        count = len(numbers)
        await queries.enqueue(["jobs"] * count, list(map(encode, numbers)), [0] * count)


if __name__ == "__main__":
    with_queries(Queries.install)()
