"""Shardline on a GPU, against exllamav2 and against dense float16. Nothing needs a network."""
