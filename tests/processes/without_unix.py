"""The `fedmix` command, without what Windows lacks. It is an imitation, not Windows."""

import errno
import fcntl
import os
import signal
import sys
from pathlib import Path

import filelock  # noqa: F401
import torch._dynamo  # noqa: F401
import torchvision  # noqa: F401

# The libraries above choose by the system's name, so they have made their choice by now.
real_open, real_fsync = os.open, os.fsync


def open_no_folder(path, *args, **kwargs):
    if Path(path).is_dir():
        raise PermissionError(errno.EACCES, "Permission denied", str(path))
    return real_open(path, *args, **kwargs)


def sync_only_writable(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    real_fsync(descriptor)


os.open, os.fsync = open_no_folder, sync_only_writable
sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios")))
for name in ("getuid", "geteuid", "getgid", "fork", "setsid", "killpg", "sched_getaffinity"):
    vars(os).pop(name, None)
for name in ("SIGHUP", "SIGKILL", "SIGSTOP", "SIGPIPE", "pthread_kill"):
    delattr(signal, name)

from fedmix.cli import main  # noqa: E402

main()
