"""Where a shard listens for the router."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from text_generation_server.utils.errors import UserError

SECRET_VARIABLE = "SHARD_SECRET"


@dataclass(frozen=True)
class TcpEndpoint:
    """For a router on another machine."""

    address: str
    secret: str = field(repr=False)

    @classmethod
    def at(cls, address: str) -> "TcpEndpoint":
        if not address.rpartition(":")[2].isdecimal() or ":" not in address:
            raise UserError(f"--listen is {address!r}; give an address and a port, as HOST:PORT")
        # Never an argument: every user of the machine can read a command line.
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
    def meeting_file(self) -> Path:
        return Path(f"{self.uds_prefix}-group")
