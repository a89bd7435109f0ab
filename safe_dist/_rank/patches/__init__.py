"""Patches on torch that see what the tap cannot."""
