"""What loading a checkpoint would find, learned from the model's tree and the tensors' headers."""
