"""The messages and the servicer, generated from `proto/shard.proto` when the package is built."""
