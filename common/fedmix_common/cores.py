"""How many cores this process may really use."""

from joblib import cpu_count


def available_cores() -> int:
    """Counts affinity masks and container CPU quotas, which `os.cpu_count` ignores."""
    return int(cpu_count())
