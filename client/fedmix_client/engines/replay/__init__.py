"""A training step that is recorded once, checked, and then repeated without its Python."""
