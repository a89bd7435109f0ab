"""The optional C++ tap: its source, its glue to the Python tap, and its build."""
