"""Find, load and diagnose the journals and traces of a run."""
