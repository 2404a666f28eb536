"""How workers and the coordinator reach and talk to each other. Imports no torch."""
