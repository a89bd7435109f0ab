"""Check the launch and start a session, around torch's `init_process_group`."""
