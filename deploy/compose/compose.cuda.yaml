# Laid over compose.yaml, this serves on every NVIDIA GPU.
services:
  shardline:
    image: shardline:cuda
    build:
      target: cuda
    # For NCCL.
    shm_size: 1g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
