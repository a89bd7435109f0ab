"""Raise into threads, cut calls short and end the process. No other part of a rank does."""
