"""Record what a trace read, as premises, and the bytecode that it made."""
