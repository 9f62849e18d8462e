"""The summary pages: the overview, dead letters by error, schedules and workers."""
