"""Bulk writes, and the keys that campaigns and cancel lists remember. None of it needs PySpark."""
