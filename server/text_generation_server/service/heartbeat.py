"""Shows the launcher that this process still runs. `launcher/src/heartbeat.rs` listens."""

import os
import sys
import threading
import time


def start() -> None:
    """Beats for as long as the interpreter runs, if a launcher has asked for it.

    The first beat also says that the model has loaded. Until then, native code may hold the GIL for
    any length of time, so the launcher expects none.
    """
    if seconds := os.environ.get("SHARDLINE_HEARTBEAT_SECONDS"):
        _beat()
        threading.Thread(target=_keep_beating, args=[float(seconds)], daemon=True).start()


def _keep_beating(seconds: float) -> None:
    while True:
        time.sleep(seconds)
        _beat()


def _beat() -> None:
    # Past `sys.stdout`, whose lock a daemon thread must not hold when the interpreter exits.
    os.write(sys.stdout.fileno(), b"heartbeat\n")
