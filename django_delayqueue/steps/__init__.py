"""Workflows: handlers whose steps are recorded, so that they can wait and be run again."""
