"""One model over several processes: who takes which part, and how they meet.

Importing this package does not import torch; `group` and `rendezvous` do.
"""

from text_generation_server.distributed.info import DistributedInfo

__all__ = ["DistributedInfo"]
