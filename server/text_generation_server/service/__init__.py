"""The shard as a process: its gRPC service, and the watchdog and heartbeat around it."""
