"""What the core reads from a session's log."""
