"""Local training. `eager.py` is the plain loop that the other engines are held to."""
