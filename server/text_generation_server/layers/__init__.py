"""The parts that models share, each built from a checkpoint's tensors and a backend."""
