"""The invariants, checked on one run. Nothing here shares logic with the core."""
