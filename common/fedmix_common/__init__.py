"""What the coordinator and the workers share."""
