"""One privacy budget for all that a site lets out."""
