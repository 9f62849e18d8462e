"""Pauses, and limits that are set at run time, for a queue or for one of its groups.

A queue's are on its `QueueState` row, which every peek reads. A group's are permits, which a claim
reads with the group's others. `pauses` and `overrides` write them, and `earlier_runs` counts what
was running before there was a limit.
"""
