"""What each phase does on entry, and the guards between the phases."""
