"""The pool of clients' means."""
