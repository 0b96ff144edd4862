"""Turns an image into embeddings, with transformers' image processors and vision towers.

`tower` imports transformers, which is slow, so only a shard that takes images imports it.
"""
