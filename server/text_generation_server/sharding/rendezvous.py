"""How shards find each other: through a file on one machine, and through shard 0 on several."""

import os
import socket
from pathlib import Path

import psutil
from torch import distributed

from text_generation_server.errors import UserError
from text_generation_server.sharding.group import ALONE, START_PATIENCE, Group
from text_generation_server.sharding.place import Place

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def join(place: Place, file: Path) -> Group:
    """Waits for the other shards."""
    if place.count == 1:
        return ALONE
    try:
        store = _tcp_store(place, *place.master) if place.master else _file_store(place, file)
        store.set(f"arrived/{place.rank}", "")
        store.wait([f"arrived/{rank}" for rank in range(place.count)], START_PATIENCE)
        group = Group(place, store)
    except (OSError, RuntimeError) as error:
        where = "{}:{}".format(*place.master) if place.master else file
        raise UserError(
            f"The {place.count} shards could not meet at {where} ({error}); "
            "check that all of them run, and that each can reach every other"
        ) from error
    file.unlink(missing_ok=True)  # All have it open, and the next start must not find it.
    return group


def _file_store(place: Place, file: Path) -> distributed.Store:
    # A file takes no port, and what Gloo and NCCL open stays on the loopback interface.
    os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, _interface("127.0.0.1")))
    # By a descriptor that stays open, since NCCL may look at the store after the name is gone.
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    return distributed.FileStore(f"/dev/fd/{descriptor}", -1)


def _tcp_store(place: Place, host: str, port: int) -> distributed.Store:
    family, _, _, _, master = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)  # Sends nothing, but chooses the route.
        own_address = probe.getsockname()[0]
    # Left alone, Gloo announces what the host's name resolves to, which is often the loopback.
    for variable in _INTERFACE_VARIABLES:
        os.environ.setdefault(variable, _interface(own_address))
    # Left alone, the store listens on every interface.
    listener = socket.create_server(master, family=family).detach() if place.rank == 0 else None
    return distributed.TCPStore(
        str(master[0]),
        port,
        is_master=place.rank == 0,
        timeout=START_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise OSError(f"no network interface has the address {address}")
