"""The journal of a rank's last calls: its writer, its reader, and the ranks on this machine."""
