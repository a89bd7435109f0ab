"""Talk to the job's store."""
