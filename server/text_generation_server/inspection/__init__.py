"""What loading a checkpoint would find, learned without reading its weights.

The family's own code loads the model, from a checkpoint that only takes notes. So nothing here
knows a tensor's name, and a new family needs no change.
"""
