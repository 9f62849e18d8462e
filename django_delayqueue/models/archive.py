"""The archive: finished messages, among them the dead letters."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from django.db import models, router
from django.utils.translation import gettext_lazy as _

from ..core.registry import QueueRef
from ..core.utils import async_twin, queryset_action
from ..core.validation import MAX_KEY_LENGTH, MAX_KIND_LENGTH
from ..groups import exits
from ..lifecycle.exits import MAX_SUMMARY_LENGTH
from .columns import Attempted, Content, Linked
from .fields import EpochField, ExactCharField, ResultField, SecretResultField
from .indexes import SparseIndex
from .querysets import KindQuerySet


class ArchiveQuerySet(KindQuerySet["ArchivedMessage"]):
    """Finished messages by outcome, and what an operator can do to them."""

    def succeeded(self) -> Self:
        return self.filter(outcome=ArchivedMessage.Outcome.SUCCEEDED)

    def failed(self) -> Self:
        """The dead letters."""
        return self.filter(outcome=ArchivedMessage.Outcome.FAILED)

    def stopping(self) -> Self:
        """The dead letters that have stopped their ordered groups."""
        return exits.stopping(self)

    @queryset_action
    def skip(self) -> int:
        """Let the groups that these have stopped go on, and return how many. They stay here."""
        return exits.lift(self)

    @queryset_action
    def delete(self) -> tuple[int, dict[str, int]]:
        from ..steps import control

        with exits.discarding(self), control.discarding(self):
            return super().delete()

    @queryset_action
    def requeue(self, *, force: bool = False) -> int:
        """Offer each key's newest row again, unless that key is live, and return how many.

        Without `force`, a row that did not succeed is left out if its key has been offered since.
        """
        from ..lifecycle.requeue import requeue  # it would load campaigns in every process

        return requeue(self, force=force)

    askip = async_twin(skip)
    arequeue = async_twin(requeue)


_QuerySetMethods = models.Manager.from_queryset(ArchiveQuerySet)


class _DeclaredMethods(models.Manager["ArchivedMessage", ArchiveQuerySet]):
    """Declares for pyright the methods that `from_queryset` copies."""

    if TYPE_CHECKING:

        def in_queue(self, queue: QueueRef) -> ArchiveQuerySet: ...
        def in_group(self, name: str) -> ArchiveQuerySet: ...
        def in_campaign(self, name: str) -> ArchiveQuerySet: ...
        def succeeded(self) -> ArchiveQuerySet: ...
        def failed(self) -> ArchiveQuerySet: ...
        def stopping(self) -> ArchiveQuerySet: ...


class ArchiveManager(_DeclaredMethods, _QuerySetMethods["ArchivedMessage"]):
    """The manager of the archive. It has the queryset's filters, but not its actions."""


class ArchivedMessage(Attempted, Content, Linked):
    """A message that has finished. A key has one row for each time that it did."""

    class Outcome(models.TextChoices):
        SUCCEEDED = "succeeded", _("succeeded")
        FAILED = "failed", _("failed")
        CANCELLED = "cancelled", _("cancelled")
        EXPIRED = "expired", _("expired")

    id = models.BigAutoField(primary_key=True)
    outcome = models.CharField(_("outcome"), max_length=16, choices=Outcome)
    startedAt = EpochField(_("started"), null=True, blank=True)
    finishedAt = EpochField(_("finished"))
    result = SecretResultField(_("result"), null=True, blank=True)
    errorSummary = ExactCharField(_("error"), max_length=MAX_SUMMARY_LENGTH, null=True, blank=True)
    """The type and first line of the error that made a dead letter, to group them by."""
    keptUntil = EpochField(null=True, blank=True, editable=False)
    """When to prune a task that has a `keep` of its own. Other rows go by their queue's."""
    exportedAt = EpochField(_("exported"), null=True, blank=True)
    source = ResultField(_("source row"), null=True, blank=True)
    """For a message from a table of the project's own: its `model` label and `fields`."""
    isOutdated = models.BooleanField(null=True, db_default=False, editable=False)
    """Whether its key has been offered again since. It is null for a success, so that the index
    finds a key's one current dead letter however often that key has run."""

    # For a workflow's child, the message that gathered it.
    parentKind = ExactCharField(max_length=MAX_KIND_LENGTH, null=True, blank=True, editable=False)
    parentKey = ExactCharField(max_length=MAX_KEY_LENGTH, null=True, blank=True, editable=False)
    parentWorkflow = ExactCharField(max_length=32, null=True, blank=True, editable=False)

    objects: ClassVar[ArchiveManager] = ArchiveManager()

    class Meta:
        db_table = "delayed_queue_archive"
        verbose_name = _("finished message")
        verbose_name_plural = _("finished messages")
        indexes = [
            models.Index(fields=["pKind", "pKey", "isOutdated"], name="delayed_queue_archive_keys"),
            models.Index(
                fields=["outcome", "pKind", "finishedAt"], name="delayed_queue_archive_outcome"
            ),
            SparseIndex(fields=["keptUntil"], name="delayed_queue_archive_kept"),
        ]

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        using = using or router.db_for_write(type(self), instance=self)
        row = ArchivedMessage.objects.using(using).filter(pk=self.pk)
        from ..steps import control

        with exits.discarding(row), control.discarding(row):
            return super().delete(using, keep_parents)
