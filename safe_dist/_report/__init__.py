"""A finding as text or JSON; a trace as a file, a table or a timeline."""
