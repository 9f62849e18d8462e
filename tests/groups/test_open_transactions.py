"""Random work on one group while views keep transactions open. No sweep repairs what it misses."""

from itertools import count
from random import Random

import pytest

from django_delayqueue import Groups, Queue
from tests.groups.helpers import blocked, run_all
from tests.support.interleaving import with_row_locks

pytestmark = [pytest.mark.django_db(transaction=True), with_row_locks]

WALKS, STEPS = 30, 25
SORTS = {
    "ordered": Groups(ordered=True),
    "debounce": Groups(debounce=2),
    "concurrency": Groups(concurrency=2),
    "rate": Groups(rate="2/5s"),
}


class Walk:
    """A worker, an operator and some views, which leave alone the keys that a view has locked."""

    def __init__(self, queue, views, clock, random):
        self.queue, self.clock, self.random = queue, clock, random
        self.idle, self.open, self.running = list(views), {}, []
        self.numbers, self.story = count(), []

    def step(self):
        steps = [self.offer, self.poll, self.poll, self.wait, self.pause, self.skip, self.end]
        self.do(self.random.choice([*steps, self.change, self.in_a_view, self.in_a_view]))

    def do(self, step):
        self.story.append((step.__name__, step()))

    def offer(self):
        key, priority = str(next(self.numbers)), self.random.choice([0, 0, 1])
        self.queue.offer(key, key=key, group="a", priority=priority)
        return key, priority

    def poll(self):
        if message := self.queue.poll():
            self.running.append(message)
        return message and message.key

    def wait(self):
        self.clock.shift(3)

    def pause(self):
        self.queue.pause(group="a", duration=2)

    def skip(self):
        return self.queue.history.stopping().skip()

    def change(self, call=lambda function: function()):
        """Finish or change one message. Returns its key, and what was done."""
        queue, locked = self.queue, self.open.values()
        changes = {}
        for message in self.running:
            changes[message.key, "ack"] = message.ack
            changes[message.key, "fail"] = lambda message=message: message.fail("no")
        for key in queue.messages.values_list("pKey", flat=True):
            rows = queue.messages.filter(pKey=key)
            changes[key, "drop"] = lambda key=key: queue.drop(key)
            changes[key, "move"] = lambda key=key: queue.offer(key, key=key, group="b")
            changes[key, "hold"] = rows.hold
            changes[key, "put off"] = lambda rows=rows: rows.shift(10**6)
        if not (free := sorted(each for each in changes if each[0] not in locked)):
            return None, None
        call(changes[chosen := self.random.choice(free)])
        return chosen

    def in_a_view(self):
        if not self.idle:
            return None
        (view := self.idle.pop()).begin()
        self.open[view], what = self.change(view)
        return self.open[view], what

    def end(self):
        if not self.open:
            return None
        view = self.random.choice(list(self.open))
        view.end(commits := self.random.random() < 0.8)
        self.idle.append(view)
        return self.open.pop(view), commits

    def finish(self):
        """Let everything end, with no new offer, which would bring the group to a claim."""
        while self.open:
            self.do(self.poll), self.do(self.wait), self.do(self.poll), self.do(self.end)
        for message in self.running:
            message.ack()
        self.skip()
        for _ in range(STEPS):
            self.clock.shift(6)
            run_all(self.queue)
            if not blocked(self.queue):
                return


@pytest.mark.parametrize("groups", SORTS.values(), ids=SORTS)
def test_no_message_is_left_blocked(sessions, clock, groups):
    for seed in range(WALKS):
        queue = Queue(f"jobs{seed}", groups=groups, lease=3600, retry=lambda *_: None)
        walk = Walk(queue, sessions[:2], clock, Random(seed))
        for _ in range(walk.random.randrange(STEPS)):
            walk.step()
        walk.finish()
        assert blocked(queue) == [], (seed, walk.story)
