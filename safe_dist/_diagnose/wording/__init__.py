"""Phrases and fixes that reports share."""
