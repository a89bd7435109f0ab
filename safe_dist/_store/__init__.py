"""This package talks to the job's store."""
