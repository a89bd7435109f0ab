"""This package shows a finding as text or JSON, and a trace as a file, a table or a timeline."""
