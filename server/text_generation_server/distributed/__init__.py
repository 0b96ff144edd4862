"""Tensor parallelism: the partition of a model over ranks, their rendezvous and collectives.

Importing this package does not import torch; `group` and `rendezvous` do.
"""

from text_generation_server.distributed.info import DistributedInfo

__all__ = ["DistributedInfo"]
