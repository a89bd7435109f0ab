"""All use of torch's private names, and all tests of its version."""
