"""A delete goes by each row as it is under its lock, not as Django first read it."""

import pytest

from django_delayqueue import Queue
from django_delayqueue.testing import drain
from tests.testapp.models import Effect, OwnMessage

DELETES = {
    "drop": lambda parents: parents.drop("parent"),
    "queryset": lambda parents: parents.messages.delete(),
    "instance": lambda parents: parents.read("parent").delete(),
    "cascade": lambda parents: Effect.objects.all().delete(),
}


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("how", DELETES)
def test_a_parent_that_gathers_as_it_is_deleted_leaves_no_child(at_every_step, how):
    model = OwnMessage if how == "cascade" else None
    parents, children = Queue("parents", model=model), Queue("children")
    parents.handler(lambda message: message.gather("all", [children.child(1), children.child(2)]))

    for interruption in at_every_step:
        fields = {"effect": Effect.objects.create()} if model else None
        parents.offer(0, key="parent", fields=fields)

        interruption.run(lambda: DELETES[how](parents), lambda: drain(parents))

        assert not parents.messages.exists()
        assert not children.messages.exists()
