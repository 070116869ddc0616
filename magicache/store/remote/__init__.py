"""Share variants through a remote. `tier` decides what moves, `link` limits the wait, and a backend moves the bytes."""
