"""DP-SGD (Abadi et al., 2016). Start at `engine.py`."""
