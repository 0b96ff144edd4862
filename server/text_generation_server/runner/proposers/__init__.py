"""Speculative decoding with a model: the shard drafts tokens, then verifies them in the same step.

The router decides which rows speculate and how far. `docs/speculation.md` describes the whole.
"""
