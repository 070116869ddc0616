"""The facts that a trace relied on: their kinds, checking a stored set, and binding it for later calls."""
