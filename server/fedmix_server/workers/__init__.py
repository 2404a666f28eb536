"""The connected workers, and the tasks that they are given."""
