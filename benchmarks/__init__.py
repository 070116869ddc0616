"""Benchmarks. `python -m benchmarks` runs the suite; every verdict is a ratio within one run."""
