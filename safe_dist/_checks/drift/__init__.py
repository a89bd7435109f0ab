"""Find replicas whose weights differ."""
