"""Shows the launcher that this process still runs. `launcher/src/heartbeat.rs` listens."""

import os
import threading
import time

from text_generation_server.utils import status


def start() -> None:
    """Sends heartbeats for as long as the interpreter runs, if a launcher has asked for them.

    The first heartbeat also says that the model has loaded. Until then, native code may hold the
    GIL for any length of time, so the launcher expects none.
    """
    if seconds := os.environ.get("SHARDLINE_HEARTBEAT_SECONDS"):
        status.heartbeat()
        threading.Thread(target=_keep_beating, args=[float(seconds)], daemon=True).start()


def _keep_beating(seconds: float) -> None:
    while True:
        time.sleep(seconds)
        status.heartbeat()
