"""The path of one call, from the entry point to its result. Start reading in `call.py`."""
