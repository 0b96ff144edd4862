#!/usr/bin/env python3
"""Plays the download, a shard or the router for the launcher's tests.

It records how it was started, then runs the Python in STAND_IN_<ROLE>, which may use the functions
here. Without a script it behaves well.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

ROLE = {"download-weights": "download", "serve": "shard"}.get(sys.argv[1], "router")
DIRECTORY = Path(os.environ["STAND_IN_DIRECTORY"])


def log(message, level="INFO", **fields):
    line = json.dumps({"level": level, "message": message, **fields})
    os.write(1, f"{line}\n".encode())


def report(status):
    os.write(int(os.environ["SHARDLINE_STATUS_FD"]), f"{json.dumps(status)}\n".encode())


def connected():
    report("ready")
    log("Connected")


def fail(message):
    report({"fatal": message})
    log(message, "ERROR")
    sys.exit(1)


def wait_for(name):
    """Returns once the test has made a file of this name."""
    while not (DIRECTORY / name).exists():
        time.sleep(0.01)


def starts():
    """How many times this role has been started, this time included."""
    return len((DIRECTORY / f"{ROLE}.starts").read_text())


def resolve(commits):
    """Reports as the download does: a commit that the launcher has pinned wins."""
    pinned = json.loads(os.environ["SHARDLINE_COMMITS"])
    report({"commits": commits | pinned})


def beat():
    report("heartbeat")


def keep_beating():
    while seconds := os.environ.get("SHARDLINE_HEARTBEAT_SECONDS"):
        beat()
        time.sleep(float(seconds))


def serve(on_sigterm=lambda: None, heartbeat=keep_beating):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with socket.socket(socket.AF_UNIX) as connection:
        if ROLE == "shard":
            connection.bind(f"{option('--uds-path')}-{os.environ['RANK']}")
            connection.listen()
            report("ready")
            threading.Thread(target=heartbeat, daemon=True).start()
        else:
            connection.connect(option("--master-shard-uds-path"))
            connected()
        signal.sigwait([signal.SIGTERM])
        log(f"{ROLE} got SIGTERM")
        on_sigterm()
        log(f"{ROLE} is done")


def hang():
    log(f"{ROLE} hangs")
    wait_for("never")


def option(flag):
    return sys.argv[sys.argv.index(flag) + 1]


if __name__ == "__main__":
    if os.environ.get("SHARDLINE_COMMITS") == "-":  # The shard has started during the download.
        (DIRECTORY / "shard.waits").touch()
        os.environ["SHARDLINE_COMMITS"] = sys.stdin.readline().strip() or sys.exit(1)
    record = {"pid": os.getpid(), "argv": sys.argv, "env": dict(os.environ)}
    draft = DIRECTORY / f"{os.getpid()}.json"  # Several shards write at once.
    draft.write_text(json.dumps(record))
    draft.replace(DIRECTORY / f"{ROLE}.json")
    with (DIRECTORY / f"{ROLE}.starts").open("a") as tally:
        tally.write("|")
    exec(os.environ.get(f"STAND_IN_{ROLE.upper()}", "" if ROLE == "download" else "serve()"))
