"""This package writes and reads the journals, in which the ranks keep their last calls."""
