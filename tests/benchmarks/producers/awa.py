"""awa, whose core is Rust. Run it with `install`, or how many jobs to run at once and a poll."""

import asyncio
import os
import sys
from dataclasses import dataclass

import awa

from tests.benchmarks.work import ahandle


@dataclass
class Numbered:
    number: int


def with_client(function):
    async def run(*arguments):
        await function(awa.AsyncClient(os.environ["DATABASE_URL"]), *arguments)

    return lambda *arguments: asyncio.run(run(*arguments))


@with_client
async def work(client, at_once, poll_ms):
    @client.task(Numbered, queue="jobs")
    async def handle(job):
        await ahandle(job.args.number)

    await client.start([("jobs", at_once)], poll_interval_ms=poll_ms)
    await asyncio.Event().wait()


@with_client
async def offer_each(client, messages):
    for number, at in messages:
        await client.insert(Numbered(number), queue="jobs", run_at=at)


@with_client
async def offer_batches(client, batches):
    for numbers in batches:
        await client.enqueue_many_copy(list(map(Numbered, numbers)), queue="jobs")


@with_client
async def install(client):
    await client.migrate()
    await client.install_queue_storage()  # its fast engine, which its first worker would turn on


if __name__ == "__main__":
    if sys.argv[1] == "install":
        install()
    else:
        work(*map(int, sys.argv[1:]))
