"""The monitor: one process a node, without torch, that compares, judges and keeps deadlines."""
