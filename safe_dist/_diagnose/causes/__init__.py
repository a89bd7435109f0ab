"""Work out why the ranks parted."""
