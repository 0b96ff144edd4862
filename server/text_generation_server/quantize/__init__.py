"""Writing quantized copies of dense models."""
