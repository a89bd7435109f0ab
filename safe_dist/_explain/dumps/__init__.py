"""Read the dumps of torch's Flight Recorder. Only the command imports this package.

Data moves one way: bytes (`plain`) -> one rank's calls (`dump`, `operations`) -> the snapshots of
one job (`assembly`). A dump is untrusted, and is all that is read: no source file is opened.
"""
