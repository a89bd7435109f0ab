"""Record what this rank does: its calls, their sites, its waits and its progress."""
