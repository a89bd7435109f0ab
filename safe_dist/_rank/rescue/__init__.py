"""Save the last finished step when a job fails, and resume from it. Imported only when used."""
