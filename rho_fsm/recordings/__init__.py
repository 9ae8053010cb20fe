"""Reads recorded traces and sessions, for the code that checks or shows them."""
