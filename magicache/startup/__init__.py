"""What runs as a process starts, or as torch is imported."""
