"""Fingerprints: text that is equal in two processes if a value or a piece of code is. Start in `depths.py`."""
