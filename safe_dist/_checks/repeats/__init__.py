"""Find training that sees the same samples again."""
