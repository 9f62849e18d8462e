from functools import cached_property

from .. import base
from .table import Table


class GroupIndex(base.GroupIndex):
    table: Table

    @cached_property
    def _indexed(self) -> str:
        return self.table.following("groupPosition")
