"""A message's life, from offer to finish. Each step is written once, for every way in."""
