"""Where a shard listens for the router."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from text_generation_server.utils.errors import UserError

SECRET_VARIABLE = "SHARD_SECRET"


@dataclass(frozen=True)
class TcpEndpoint:
    """The address on which a shard serves a router on another machine."""

    address: str
    secret: str = field(repr=False)

    @classmethod
    def at(cls, address: str) -> "TcpEndpoint":
        if not address.rpartition(":")[2].isdecimal() or ":" not in address:
            raise UserError(f"--listen is {address!r}; give an address and a port, as HOST:PORT")
        # The secret is not a flag, because every user of the machine can read a command line.
        if not (secret := os.environ.get(SECRET_VARIABLE)):
            raise UserError(f"--listen needs a secret for callers to show; set {SECRET_VARIABLE}")
        return cls(address, secret)


@dataclass(frozen=True)
class Endpoints:
    uds_prefix: Path
    tcp: TcpEndpoint | None = None

    def socket(self, rank: int) -> Path:
        return Path(f"{self.uds_prefix}-{rank}")

    @property
    def rendezvous_file(self) -> Path:
        return Path(f"{self.uds_prefix}-group")
