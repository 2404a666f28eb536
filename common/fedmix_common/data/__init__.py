"""Data sets, partitions and the readers of users' files."""
