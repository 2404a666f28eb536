"""The `fedmix` command, but stopping cleanly once its standard input closes."""

import os
import signal
import threading

from fedmix.cli import main


def _stop_with_supervisor() -> None:
    os.read(0, 1)  # returns when the sweep closes its end of the pipe, or dies
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    main()
