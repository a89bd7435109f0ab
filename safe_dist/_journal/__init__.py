"""Write and read the journals, in which the ranks keep their last calls."""
