"""What magicache needs of Python itself: frames, monitoring events, names, wrappers and forks."""
