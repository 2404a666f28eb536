"""From checked updates and means to the next model and the pool."""
