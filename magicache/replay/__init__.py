"""A hit: stored bytecode, graph loaders and the kernel runtime. Only `through_torch` imports the compiler."""
