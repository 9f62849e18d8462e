"""Durable steps, waits and children. docs/architecture.md has the outline."""
