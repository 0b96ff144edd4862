"""What each format and bitrate costs SmolLM2 in accuracy, beside llama.cpp's types."""
