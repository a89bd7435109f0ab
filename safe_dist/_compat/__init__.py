"""The only place that touches torch's private names or asks its version."""
