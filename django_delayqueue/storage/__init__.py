"""Where a queue's rows are, and how to reach them safely."""
