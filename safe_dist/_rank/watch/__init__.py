"""This package has the ranks compare notes, and finds the verdicts."""
