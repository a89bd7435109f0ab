"""Checks for faults that do not hang a job."""
