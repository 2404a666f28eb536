"""The gRPC service around the round logic."""
