"""Collect what a report needs to know about this rank: its threads, loop and values."""
