"""Show findings, calls and live status as text, JSON or metrics."""
