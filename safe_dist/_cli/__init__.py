"""This package is the `safe-dist` command. Nothing here imports torch."""
