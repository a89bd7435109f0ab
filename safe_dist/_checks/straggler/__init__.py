"""Find the ranks that the others keep waiting for."""
