"""Exchanges and their bindings, and the mail that is not tasks: commands, replies and events.

Mail is for a process that is running now. It never waits for a transaction, and is not leased.
Whoever listens renews its bindings, so those of a dead process expire, and its mail with them.
Apart from what takes no query, all of this runs on a courier's thread.
"""

import atexit
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar, NamedTuple, TypeVar

from django.db import DatabaseError, connections

from .. import db
from ..core import clock, conf, encryption, registry
from ..db import transactions
from ..exceptions import InvalidPayload
from ..models.celery import CeleryBinding, CeleryMail
from ..serializers import decode, encode
from ..worker.log import logger
from .broker import SERIALIZER, Broker, Raw, clear_errors, task_id_of
from .courier import MAIL, Chore, courier
from .hooks import celery_worker
from .revocations import digest

R = TypeVar("R")

EVERYTHING = ".*"
"""The pattern of a fan-out exchange's bindings."""

SHORTEST_LIFE = 60.0
FIRST_PAUSE = 0.005
EVENTS_LINGER = 0.02
MOST_EVENTS = MOST_REMEMBERED = 10_000
MOST_FETCHED = 500


class Binding(NamedTuple):
    queue: str
    exchange: str
    pattern: str
    """A regular expression for routing keys."""
    mailbox: str | None = None
    """Where its mail goes, if the queue is temporary. Tasks always go to the queue itself."""
    life: float | None = None
    """For how many seconds a temporary queue outlasts its process."""

    @property
    def id(self) -> str:
        return digest(*self[:4])


class Exchanges:
    """One process's view of the exchanges in one database."""

    _known: ClassVar[dict[tuple[int, str], "Exchanges"]] = {}

    def __init__(self, broker: Broker) -> None:
        self._inboxes: defaultdict[str | None, deque[Raw]] = defaultdict(deque)
        self._broker, self._using = broker, broker.using
        self._renew_at: dict[Binding, float] = {}
        self._listeners: dict[object, tuple[list[Binding], Callable[[], None]]] = {}
        self._events: deque[Raw] = deque(maxlen=MOST_EVENTS)
        self._pause, self._prune_at = FIRST_PAUSE, 0.0
        self._polling = Chore("fetch Celery's commands and events", self._poll, MAIL)
        self._sending = Chore("send Celery's events", self._send_events, MAIL)
        atexit.register(self._send_events)

    @classmethod
    def of(cls, broker: Broker) -> "Exchanges":
        if (key := (os.getpid(), broker.using)) not in cls._known:
            cls._known.setdefault(key, cls(broker))
        return cls._known[key]

    # For any thread

    def bind(self, binding: Binding) -> None:
        if self._renew_at.get(binding, 0) <= time.monotonic():
            self._call(partial(self._bind, binding))

    def unbind(self, bindings: list[Binding]) -> None:
        ids = [binding.id for binding in bindings]
        for binding in bindings:
            self._renew_at.pop(binding, None)
            self._inboxes.pop(binding.mailbox, None)
        self._call(lambda: CeleryBinding.objects.using(self._using).filter(pk__in=ids).delete())

    def listen(self, listener: object, bindings: list[Binding], ring: Callable[[], None]) -> None:
        """Keep these bindings alive, and ring when there is mail for them."""
        self._listeners[listener], self._pause = (bindings, ring), FIRST_PAUSE
        self._polling.run_within(0)

    def stop_listening(self, listener: object) -> None:
        self._listeners.pop(listener, None)

    def fetch(self, bindings: list[Binding]) -> bool:
        """Move their mail to this process. False if there was none."""
        return self._call(partial(self._fetch, bindings))

    def fetch_all(self) -> None:
        self.fetch([each for bindings, _ in list(self._listeners.values()) for each in bindings])

    def take(self, bindings: list[Binding]) -> Raw | None:
        """The next piece of their mail that has been fetched."""
        for binding in bindings:
            if inbox := self._inboxes.get(binding.mailbox):
                return inbox.popleft()
        return None

    def route(self, message: Raw) -> set[str]:
        """Post it to the mailboxes that it matches. Return the queues that have to store it."""
        return self._call(lambda: self._route([message]))[0]

    def add_event(self, message: Raw) -> None:
        """Have it sent soon, in a batch, since a worker may send several for each task."""
        self._events.append(message)
        self._sending.run_within(EVENTS_LINGER)

    def _send_events(self) -> None:
        if events := [self._events.popleft() for _ in range(len(self._events))]:
            for event, queues in zip(events, self._call(partial(self._route, events)), strict=True):
                for queue in queues:
                    self._broker.send(queue, event)

    def _call(self, work: Callable[[], R]) -> R:
        def run() -> R:
            self._leave_sqlite_to_the_site()
            with clear_errors(connections[self._using]):
                return transactions.run(connections[self._using], work)

        return courier(MAIL).call(run)

    # On the courier's thread

    def _leave_sqlite_to_the_site(self) -> None:
        """Keep these tables in a second file, or any open transaction would hold up all mail."""
        site = connections[self._using]
        if self._using in connections.settings and db.server(site).single_writer:
            if getattr(site, "is_in_memory_db", bool)():
                return
            own = connections[f"{self._using}-celery"] = site.copy(f"{self._using}-celery")
            own.settings_dict["NAME"] = f"{site.settings_dict['NAME']}-celery"
            in_use = courier(MAIL).connections
            in_use.all = [*in_use.all, own]
            for model in (CeleryBinding, CeleryMail):
                if model._meta.db_table not in own.introspection.table_names():
                    with suppress(DatabaseError), own.schema_editor() as editor:
                        editor.create_model(model)  # unless another process has just done so
            self._using = own.alias

    def _bind(self, binding: Binding) -> None:
        bindings = CeleryBinding.objects.using(self._using)
        expires_at = binding.life and clock.after(round(binding.life * 1000))
        if not bindings.filter(pk=binding.id).update(expiresAt=expires_at):
            row = CeleryBinding(binding.id, *binding[:4], expires_at)
            bindings.bulk_create([row], ignore_conflicts=True)
        if len(self._renew_at) > MOST_REMEMBERED:  # each thread has reply queues of its own
            self._renew_at.clear()
        self._renew_at[binding] = time.monotonic() + (binding.life or SHORTEST_LIFE) / 3

    def _route(self, messages: list[Raw]) -> list[set[str]]:
        addresses = [message["properties"]["delivery_info"] for message in messages]
        live = CeleryBinding.objects.using(self._using).exclude(expiresAt__lt=clock.now_ms())
        live = live.filter(exchange__in={address["exchange"] for address in addresses})
        # The nameless exchange has a binding for every temporary queue.
        bindings = list(
            live if addresses[0]["exchange"] else live.filter(queue=addresses[0]["routing_key"])
        )
        mail, queues = [], []
        for message, address in zip(messages, addresses, strict=True):
            matching = [
                each
                for each in bindings
                if each.exchange == address["exchange"]
                and re.fullmatch(each.pattern, address["routing_key"])
            ]
            is_mail = task_id_of(message) is None
            mailboxes = {each.mailbox: each for each in matching if each.mailbox and is_mail}
            for mailbox, each in mailboxes.items():
                body, _ = encode(SERIALIZER, message)
                if registry.encrypted_names():  # events and replies repeat arguments and results
                    body = encryption.encrypt(body)
                mail.append(CeleryMail(mailbox=mailbox, message=body, expiresAt=each.expiresAt))
            queues.append({each.queue for each in matching if each.mailbox not in mailboxes})
            is_for_queue = not address["exchange"] and not matching
            if is_for_queue and message["properties"].get("delivery_mode") != 1:
                queues[-1].add(address["routing_key"])
        CeleryMail.objects.using(self._using).bulk_create(mail, batch_size=100)
        return queues

    def _poll(self) -> float | None:
        if not (listeners := list(self._listeners.values())):
            return None
        bindings = [binding for some, _ in listeners for binding in some]
        for binding in bindings:
            self.bind(binding)
        if self.fetch(bindings):
            self._pause = FIRST_PAUSE
            for _, ring in listeners:
                ring()
        # Only a worker prunes, since on SQLite a sender would wait for its own open transaction.
        if celery_worker() and time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + SHORTEST_LIFE
            self._call(self._prune)
        self._pause = min(self._pause * 2, conf.options().POLL_INTERVAL)
        return self._pause

    def _fetch(self, bindings: list[Binding]) -> bool:
        mailboxes = {binding.mailbox for binding in bindings if binding.mailbox}
        mail = CeleryMail.objects.using(self._using)
        found = list(mail.filter(mailbox__in=mailboxes).order_by("pk")[:MOST_FETCHED])
        if found:
            mail.filter(pk__in=[each.pk for each in found]).delete()
        for each in found:
            try:
                self._inboxes[each.mailbox].append(decode(SERIALIZER, each.message))
            except InvalidPayload as error:
                logger.error("A command, reply or event of Celery's was dropped. %s", error)
        return bool(found)

    def _prune(self) -> None:
        now = clock.now_ms()
        expired = CeleryBinding.objects.using(self._using).filter(expiresAt__lt=now)
        live = CeleryBinding.objects.using(self._using).exclude(expiresAt__lt=now)
        # A broadcast's queue was one worker's own, so no other will run the tasks left in it.
        for each in expired.filter(pattern=EVERYTHING).exclude(queue__in=live.values("queue")):
            with suppress(ValueError):  # its name is too long to have had any
                self._broker.purge(each.queue, later_ones=True)
        expired.delete()
        CeleryMail.objects.using(self._using).filter(expiresAt__lt=now).delete()
