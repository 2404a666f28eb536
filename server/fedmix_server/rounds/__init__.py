"""Round logic: plain state machines with an injected clock."""
