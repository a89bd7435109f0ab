"""Fetch and describe Python stacks, of this process or of another on the same node."""
