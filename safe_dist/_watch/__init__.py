"""What the ranks tell each other, and how a job is stopped."""
