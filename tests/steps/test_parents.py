from django_delayqueue import Fail
from django_delayqueue.models import ArchivedMessage, Gather
from tests.steps.helpers import on_both_tables, run


def parents_of(queue):
    rows = ArchivedMessage.objects.in_queue(queue).order_by("pKey")
    return list(rows.values_list("outcome", "parentKind", "parentKey", "parentWorkflow"))


@on_both_tables
def test_an_archived_child_names_its_parent_after_that_has_gone(flow):
    def work(message):
        if message.payload:
            raise Fail("no")

    kids = flow(work, "kids", keep=60)
    parents = flow(lambda m: m.gather("all", map(kids.child, [0, 1]), return_exceptions=True)[0])
    parents.offer(None, key="order/7")
    run(parents)
    parent = "flows|json", "order/7", parents.messages.get().workflow
    kids.offer(0, key="no child")
    run(parents, kids)

    assert not Gather.objects.exists()
    assert parents_of(kids) == [
        ("succeeded", *parent),
        ("failed", *parent),
        ("succeeded", None, None, None),
    ]


def test_a_child_that_is_cancelled_as_its_parent_is_deleted_names_it(flow):
    kids = flow(None, "kids")
    parents = flow(lambda message: message.gather("all", [kids.child(0)]))
    parents.offer(None, key="order/7")
    run(parents)
    workflow = parents.messages.get().workflow
    parents.messages.delete()
    assert parents_of(kids) == [("cancelled", "flows|json", "order/7", workflow)]
