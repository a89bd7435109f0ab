"""This package checks a launch, and finds out which ranks have come."""
