"""Messages generated from `proto/shard.proto` when the package is built."""
