"""Methods: what a client computes, and how the coordinator combines it."""
