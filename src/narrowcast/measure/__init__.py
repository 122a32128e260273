"""Checking and timing what a device runs."""
