"""What this rank does: the tap, call sites, waits, progress and the journal."""
