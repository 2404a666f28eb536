"""Starting the command, and reading a process's memory and CPU time from Linux's /proc."""

import os
import sys
from pathlib import Path

FEDMIX = [sys.executable, "-m", "fedmix"]


def set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def memory_mb(pid, field="VmRSS"):
    """In 10^6 bytes. `VmHWM` is the peak, and `RssAnon` leaves out shared libraries and files."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
