"""This package wires the parts together, for `init`, `install` and `shutdown`."""
