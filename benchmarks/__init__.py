"""Shardline against llama.cpp, on the same weights, threads and HTTP client."""
