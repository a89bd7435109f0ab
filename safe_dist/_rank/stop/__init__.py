"""This package alone raises into a thread, cuts a call short, signals or ends a process."""
