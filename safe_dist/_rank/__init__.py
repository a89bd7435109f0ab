"""Everything that runs inside a training process."""
