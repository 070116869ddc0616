"""What the process has: its configs, thread state, operators, tables, compiler marks, ranks and owners of code."""
