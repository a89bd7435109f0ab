"""Rules that find an error in the ranks' snapshots."""
