"""Checking the order of a recording's events."""
