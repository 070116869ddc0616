"""Every private name of torch, every patch to it, and every difference between its releases."""
