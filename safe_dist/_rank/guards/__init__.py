"""The guards: sections, rank-zero work, and checks that the ranks make together."""
