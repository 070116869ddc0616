"""A hit: load a stored frame and its graph. Only `graph/through_torch.py` imports the compiler."""
