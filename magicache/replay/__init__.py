"""A hit: stored bytecode, graph loaders and kernels. A graph that loads directly imports no compiler."""
