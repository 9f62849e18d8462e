"""The broker as kombu sees it: a transport and its channels."""

from __future__ import annotations

import re
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from amqp.exceptions import RecoverableConnectionError
from amqp.protocol import queue_declare_ok_t
from celery import current_app, signals
from celery.exceptions import Reject
from django.db import Error, connections
from kombu import Connection
from kombu.asynchronous import Hub
from kombu.common import maybe_declare
from kombu.exceptions import OperationalError
from kombu.transport import virtual

from .. import db
from ..exceptions import ConfigurationError
from ..lifecycle import exits
from . import hooks, revocations
from .broker import Broker, Raw, task_id_of
from .courier import courier
from .exchanges import EVERYTHING, SHORTEST_LIFE, Binding, Exchanges
from .hooks import celery_worker

if TYPE_CHECKING:  # a process that only sends loads no worker
    from celery.worker import WorkController

    from .consumer import Consumer, Delivery

Callback = Callable[["Message"], None]

TRANSIENT = 1
"""The `delivery_mode` of events and replies."""

CALL_HEADERS = "task", "argsrepr", "kwargsrepr"


class Message(virtual.Message):
    delivery: Delivery | None = None
    """None for mail, which has left the database by now."""

    def ack(self, multiple: bool = False) -> None:
        super().ack(multiple)
        if self.delivery is None or self.delivery.is_followed:
            return
        if error := sys.exception():  # Celery acks what it cannot decode, in an `except` block
            self.delivery.fail(error)
        else:
            self.delivery.end(exits.SUCCEEDED)

    def reject(self, requeue: bool = False) -> None:
        super().reject(requeue)
        if self.delivery is None:
            if requeue:
                self.channel.put_back(self._raw)
        elif requeue:
            self.delivery.end(exits.RELEASED)
        else:
            self.delivery.fail(sys.exception() or Reject("The consumer rejected it."))

    def requeue(self) -> None:
        self.reject(requeue=True)


class Channel(virtual.Channel):
    connection: Transport

    def __init__(self, connection: Transport, **options: Any) -> None:
        super().__init__(connection, **options)
        self.client = connection.broker
        """It has `llen`, as Redis's client does."""
        self._consumer: Consumer | None = None
        self._readers: dict[str, tuple[list[Binding], Callback]] = {}
        """The bindings and callback of each temporary queue that is being consumed."""

    @property
    def _exchanges(self) -> Exchanges:
        return Exchanges.of(self.client)

    # Declaring

    def prepare_queue_arguments(self, arguments: Raw, **options: Any) -> Raw:
        expires = options.get("expires")
        return {**arguments, "x-expires": expires * 1000} if expires else arguments

    def queue_declare(
        self, queue: str | None = None, passive: bool = False, **options: Any
    ) -> queue_declare_ok_t:
        queue = queue or f"amq.gen-{uuid4()}"
        expires = (options.get("arguments") or {}).get("x-expires", 0) / 1000
        if expires or options.get("auto_delete") or options.get("exclusive"):
            self.connection.lives[queue] = max(expires, SHORTEST_LIFE)
            self._add(queue, "", re.escape(queue))
        # Kombu's own declarations pass `nowait`. They have no use for a count, which can be slow.
        is_counted = passive or "nowait" not in options
        return queue_declare_ok_t(queue, self.client.llen(queue) if is_counted else 0, 0)

    def queue_bind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **options: Any
    ) -> None:
        self._add(queue, exchange or "amq.direct", self._pattern(exchange, routing_key))

    def queue_unbind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **options: Any
    ) -> None:
        self._remove([self._binding(queue, exchange or "", self._pattern(exchange, routing_key))])

    def queue_delete(self, queue: str, if_empty: bool = False, **options: Any) -> None:
        if self.connection.lives.pop(queue, None) is None:
            if if_empty and self.client.llen(queue):
                return
            self.client.purge(queue, later_ones=True)
        self._remove(self._bindings_of(queue))

    def queue_purge(self, queue: str, **options: Any) -> int:
        return self.client.purge(queue)

    def _pattern(self, exchange: str | None, routing_key: str) -> str:
        sort = self.typeof(exchange)
        if sort.type == "topic":
            return str(sort.key_to_pattern(routing_key))
        return EVERYTHING if sort.type == "fanout" else re.escape(routing_key or "")

    def _binding(self, queue: str, exchange: str, pattern: str) -> Binding:
        if (life := self.connection.lives.get(queue)) is None:
            return Binding(queue, exchange, pattern)
        # Workers may share a name, and each has to hear every command, but none from before it.
        listener = self.connection.id if pattern == EVERYTHING else None
        return Binding(queue, exchange, pattern, revocations.digest(queue, listener), life)

    def _add(self, queue: str, exchange: str, pattern: str) -> None:
        """A lasting binding is stored once its queue is consumed, so a sender needs no courier."""
        self.connection.bindings.add(binding := self._binding(queue, exchange, pattern))
        if binding.life:
            self._store([binding])

    def _store(self, bindings: list[Binding]) -> None:
        for binding in bindings:
            try:
                self._exchanges.bind(binding)
            except OperationalError:
                if celery_worker() is None:  # a worker listens next, which tries again
                    raise

    def _remove(self, bindings: list[Binding]) -> None:
        self.connection.bindings.difference_update(bindings)
        self._exchanges.unbind(bindings)

    def _bindings_of(self, queue: str) -> list[Binding]:
        return [binding for binding in self.connection.bindings if binding.queue == queue]

    # Sending

    def basic_publish(self, message: Raw, exchange: str, routing_key: str, **options: Any) -> None:
        body, properties = message["body"], message["properties"]
        exchange, routing_key = exchange or "", routing_key or ""
        properties["delivery_info"] = {"exchange": exchange, "routing_key": routing_key}
        properties["body_encoding"] = None if isinstance(body, str) else "base64"
        body, _ = self.encode_body(body, properties["body_encoding"])
        headers = message.pop("headers")
        # The admin's lists read only the start of a payload, and show the call from these.
        call = {name: headers[name] for name in CALL_HEADERS if name in headers}
        message = {"headers": call | headers, **message, "body": body}
        if task_id_of(message) is not None:
            revocations.annotate(message)
            queues = self._route_task(message, exchange, routing_key) if exchange else {routing_key}
        elif properties["delivery_mode"] == TRANSIENT and self.typeof(exchange).type == "topic":
            return self._exchanges.add_event(message)
        else:
            queues = self._exchanges.route(message) | self._declared(exchange, routing_key)
        for queue in queues:
            self.client.send(queue, message)
        return None

    def put_back(self, mail: Raw) -> None:
        self._exchanges.route(mail)

    def _declared(self, exchange: str, routing_key: str) -> set[str]:
        return {
            each.queue
            for each in self.connection.bindings
            if each.exchange == exchange and not each.life
            if re.fullmatch(each.pattern, routing_key)
        }

    def _route_task(self, message: Raw, exchange: str, routing_key: str) -> set[str]:
        """It goes to the queues that are configured here, and those that any worker has bound."""
        configured = current_app.amqp.queues.values()
        for queue in configured:
            if not queue.auto_delete:
                maybe_declare(queue(self), self)
        queues = self._exchanges.route(message) | self._declared(exchange, routing_key)
        fanouts = [each.exchange.name for each in configured if each.exchange.type == "fanout"]
        if not (queues or exchange in fanouts or self.typeof(exchange).type == "fanout"):
            raise ConfigurationError(
                f"No queue is bound to the exchange {exchange!r} with the routing key "
                f"{routing_key!r}, so this task would be lost. Add one to CELERY_TASK_QUEUES."
            )
        return queues

    # Consuming

    @property
    def consumer(self) -> Consumer:
        if self._consumer is None:
            from .consumer import Consumer

            self._consumer = Consumer(self.client, self.connection.ring, self.connection.call_soon)
        return self._consumer

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self.consumer.prefetch_count = prefetch_count
        self.consumer.on_room()

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callback, consumer_tag: str, **options: Any
    ) -> None:
        self.connection.open_bell()
        self._consumers.add(consumer_tag)
        self._tag_to_queue[consumer_tag] = queue
        self._store(bindings := self._bindings_of(queue))
        self._exchanges.listen((self, consumer_tag), bindings, self.connection.ring)
        if no_ack and queue in self.connection.lives:
            self._readers[queue] = bindings, callback
        else:
            self.consumer.add(queue, partial(self._on_claimed, callback, no_ack))

    def basic_cancel(self, consumer_tag: str) -> None:
        if queue := self._tag_to_queue.pop(consumer_tag, None):
            self._consumers.discard(consumer_tag)
            self._exchanges.stop_listening((self, consumer_tag))
            if self._readers.pop(queue, None) is None:
                self.consumer.cancel(queue)

    def basic_get(self, queue: str, no_ack: bool = False, **options: Any) -> Message | None:
        if queue not in self.connection.lives:
            raise NotImplementedError(f"Read {queue!r} with a Consumer, which keeps its leases.")
        bindings = self._bindings_of(queue)
        if (mail := self._exchanges.take(bindings)) is None:
            self._exchanges.fetch(bindings)
            mail = self._exchanges.take(bindings)
        return self._message(mail) if mail else None

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        """`Message` does the work of this and the next."""

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        pass

    def deliver_mail(self) -> bool:
        """One piece, since its reader may want no more. False if there is none."""
        for bindings, callback in list(self._readers.values()):
            if mail := self._exchanges.take(bindings):
                self.connection.ring()  # for the next
                callback(self._message(mail))
                return True
        return False

    def deliver_tasks(self) -> bool:
        return self._consumer is not None and self._consumer.deliver()

    def close(self) -> None:
        super().close()
        if self._consumer is not None:
            self._consumer.close()

    def _message(self, raw: Raw, tag: str = "") -> Message:
        raw["properties"]["delivery_tag"] = tag
        return Message(raw, channel=self)

    def _on_claimed(self, callback: Callback, no_ack: bool, raw: Raw, delivery: Delivery) -> None:
        try:
            raw["properties"]["delivery_info"]["redelivered"] = delivery.lease.attempt > 1
            message = self._message(raw, delivery.lease.key)
        except (LookupError, TypeError, ValueError) as error:  # it has been edited
            return delivery.fail(error)
        message.delivery = delivery
        if revocations.AFTER_A_REVOKE in raw:
            with suppress(OperationalError):
                self._exchanges.fetch_all()
            while any(channel.deliver_mail() for channel in self.connection.channels):
                pass
        callback(message)
        if no_ack and not message.acknowledged:
            message.ack()
        return None


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "delayqueue"
    can_parse_url = True  # or kombu would put the alias in lower case
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Connection, **options: Any) -> None:
        super().__init__(client, **options)
        self.id = uuid4().hex
        self.broker = Broker(client.hostname or "", client.transport_options)
        self.bindings: set[Binding] = set()
        self.lives: dict[str, float] = {}
        """The temporary queues, with the seconds for which each outlasts this process."""
        self._bell: tuple[socket.socket, socket.socket] | None = None
        self._hub: Hub | None = None
        self._hub_thread = 0
        self._is_called = False

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        return uri

    def establish_connection(self) -> Transport:
        # Celery waits for its broker before it starts. SQLite has no server to wait for.
        if celery_worker() and not db.server(connections[self.broker.using]).single_writer:
            try:
                courier().call(lambda: connections[self.broker.using].ensure_connection())
            except Error as error:
                raise RecoverableConnectionError(str(error)) from error
        super().establish_connection()
        return self

    def close_connection(self, connection: Transport) -> None:
        super().close_connection(connection)
        if self._bell is not None:
            if self._hub is not None:
                self._hub.remove(self._bell[0])
            for end in self._bell:
                end.close()

    # Waking the thread that delivers

    def open_bell(self) -> socket.socket:
        if self._bell is None:
            self._bell = socket.socketpair()
            for end in self._bell:
                end.setblocking(False)
        return self._bell[0]

    def ring(self) -> None:
        """For any thread that has something to deliver."""
        if self._bell is not None:
            with suppress(OSError):  # it is full, and so has rung, or else it is closed
                self._bell[1].send(b"!")

    def call_soon(self) -> None:
        """Like `ring`, but without a system call if this is the event loop's own thread."""
        if self._hub is None or threading.get_ident() != self._hub_thread:
            self.ring()
        elif not self._is_called:
            self._is_called = True
            self._hub.call_soon(self._deliver_tasks)

    def register_with_event_loop(self, connection: Transport, loop: Hub) -> None:
        self._hub, self._hub_thread = loop, threading.get_ident()
        loop.add_reader(self.open_bell(), self._on_ring)

    def drain_events(self, connection: Transport, timeout: float | None = None) -> None:
        ends_at = None if timeout is None else time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(self.open_bell(), selectors.EVENT_READ)
            while not self._on_ring():
                if not selector.select(ends_at and ends_at - time.monotonic()):
                    raise TimeoutError

    def _on_ring(self) -> bool:
        with suppress(BlockingIOError):
            self.open_bell().recv(4096)
        channels = list(self.channels)
        return sum(channel.deliver_mail() or channel.deliver_tasks() for channel in channels) > 0

    def _deliver_tasks(self) -> None:
        self._is_called = False
        for channel in list(self.channels):
            channel.deliver_tasks()


def _on_worker_init(sender: WorkController, **details: object) -> None:
    if hooks.is_ours(sender.app):
        from . import reporting

        reporting.prepare(sender)


hooks.install()
signals.worker_init.connect(_on_worker_init)
