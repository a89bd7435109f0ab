"""The `safe-dist` command. Nothing here imports torch."""
