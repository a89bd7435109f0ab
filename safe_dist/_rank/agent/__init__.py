"""The agent: the one thread that a rank gains, and its connection to the monitor."""
