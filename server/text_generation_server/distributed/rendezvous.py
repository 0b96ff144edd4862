"""How shards find each other: through a file on one machine, and through shard 0 on several."""

import os
import socket
from pathlib import Path

import psutil
from torch import distributed

from text_generation_server.distributed.group import ALONE, START_TIMEOUT, Group
from text_generation_server.distributed.info import DistributedInfo
from text_generation_server.utils.errors import UserError

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def join(info: DistributedInfo, file: Path) -> Group:
    """Waits for the other shards."""
    if info.world_size == 1:
        return ALONE
    try:
        store = _tcp_store(info, *info.master) if info.master else _file_store(info, file)
        store.set(f"arrived/{info.rank}", "")
        store.wait([f"arrived/{rank}" for rank in range(info.world_size)], START_TIMEOUT)
        group = Group(info, store)
    except (OSError, RuntimeError) as error:
        where = "{}:{}".format(*info.master) if info.master else file
        raise UserError(
            f"The {info.world_size} shards could not meet at {where} ({error}); "
            "check that all of them run, and that each can reach every other"
        ) from error
    file.unlink(missing_ok=True)  # Every shard has it open, and the next start must not find it.
    return group


def _file_store(info: DistributedInfo, file: Path) -> distributed.Store:
    # A file takes no port, and what Gloo and NCCL open stays on the loopback interface.
    os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, _interface("127.0.0.1")))
    # Open it through a descriptor, since NCCL may read the store after the file is unlinked.
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    return distributed.FileStore(f"/dev/fd/{descriptor}", -1)


def _tcp_store(info: DistributedInfo, host: str, port: int) -> distributed.Store:
    family, _, _, _, master = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)  # Sends nothing, but chooses the route.
        own_address = probe.getsockname()[0]
    # By default Gloo announces what the host's name resolves to, which is often the loopback.
    for variable in _INTERFACE_VARIABLES:
        os.environ.setdefault(variable, _interface(own_address))
    # By default the store listens on every interface.
    listener = socket.create_server(master, family=family).detach() if info.rank == 0 else None
    return distributed.TCPStore(
        str(master[0]),
        port,
        is_master=info.rank == 0,
        timeout=START_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise OSError(f"no network interface has the address {address}")
