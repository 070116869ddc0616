"""Names and thin adapters for torch's private parts, the way to patch torch, and the differences between releases."""
