"""Order, limits, fairness and debounce for each group. docs/architecture.md has the outline."""
