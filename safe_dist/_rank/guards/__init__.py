"""This package holds the public guards: sections, rank-zero work and joint checks."""
