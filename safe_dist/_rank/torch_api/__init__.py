"""This package alone touches torch's private names or asks its version."""
