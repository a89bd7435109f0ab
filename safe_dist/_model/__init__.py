"""The plain data that all parts share. This package imports only the standard library."""
