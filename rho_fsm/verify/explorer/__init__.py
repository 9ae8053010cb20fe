"""Every order of commands, answers and faults within a scenario's bounds."""
