"""This package holds the plain data that all parts share. It imports only the standard library."""
