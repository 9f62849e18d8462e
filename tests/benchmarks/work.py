"""What a handler does before it notes its message. The variable WORK chooses, in `headline`.

Run this module with a port, and it is the server on which the handlers wait.
"""

import asyncio
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.handled import note

WORK = os.environ.get("WORK", "empty")
PORT = int(os.environ.get("WORK_PORT", 0))
ANSWER_SECONDS = 0.1
AT_ONCE = 200

if WORK == "orm":
    import django
    from django.apps import apps

    if not apps.apps_ready:  # some peers' workers know nothing of Django
        django.setup()
    from tests.benchmarks.models import Effect

_orm_threads = ThreadPoolExecutor(4)


def handle(number):
    if WORK == "orm":
        Effect.objects.get(pk=Effect.objects.create(number=number).pk)
    elif WORK == "network":
        with socket.create_connection(("127.0.0.1", PORT)) as line:
            assert line.recv(1)
    note(number)


async def ahandle(number):
    if WORK == "orm":
        return await asyncio.get_running_loop().run_in_executor(_orm_threads, handle, number)
    if WORK == "network":
        reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
        assert await reader.read(1)
        writer.close()
    return note(number)


class SlowAnswer(asyncio.Protocol):
    def connection_made(self, transport):
        def answer():
            transport.write(b".")
            transport.close()

        asyncio.get_running_loop().call_later(ANSWER_SECONDS, answer)


async def serve(port):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(SlowAnswer, "127.0.0.1", port, backlog=10 * AT_ONCE)
    print("Listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
