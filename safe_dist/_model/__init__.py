"""Plain data that every other part shares. Imports nothing but the standard library."""
