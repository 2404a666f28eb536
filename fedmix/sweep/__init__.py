"""Sweeps: methods x settings x seeds from one file, each cell an ordinary run."""
