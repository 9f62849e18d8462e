"""PgQueuer on asyncpg and uvloop. Run it with `install`, or a batch size and a limit to work."""

import json
import os
import sys
from datetime import UTC, datetime

import asyncpg
import uvloop
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver
from pgqueuer.queries import Queries

from tests.benchmarks.work import ahandle


async def connect():
    return AsyncpgDriver(await asyncpg.connect(os.environ["DATABASE_URL"]))


async def work(batch_size, at_once=None):
    queuer = PgQueuer(await connect())

    @queuer.entrypoint("jobs")
    async def handle(job):
        await ahandle(json.loads(job.payload)["number"])

    await queuer.run(batch_size=batch_size, max_concurrent_tasks=at_once)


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
    if sys.argv[1] == "install":
        with_queries(Queries.install)()
    else:
        uvloop.run(work(*map(int, sys.argv[1:])))
