"""Reading what was recorded, as a trace or as a session, for everything that checks or shows it."""
