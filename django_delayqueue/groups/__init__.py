"""Order, limits, fairness and debounce for each group of a queue's messages.

A message that its group holds up is *blocked*: it is not due until something unblocks it. It waits
in its group's `line`, for one of the group's `permits` to end. `offers` puts rows in line,
`claiming` and `turns` decide which may start, and `exits` lets the next one go.
"""
