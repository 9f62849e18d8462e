"""The summary pages: queues, groups, dead letters by error, schedules and workers."""
