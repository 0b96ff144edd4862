"""The model shard of Shardline. Its public surface is the `text-generation-server` command."""
