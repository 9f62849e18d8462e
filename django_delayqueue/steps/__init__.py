"""Workflows: handlers whose steps are recorded, so that they can wait and be run again.

A new kind of wait needs a sort in `records`, a function like `calls.sleep`, and its two methods in
`api`. If something other than time ends it, add it to the checks at the end of `exits`.
"""
