"""Observe the program's code that runs during a compile and that Dynamo does not trace.

Note [Untraced code]
Custom passes and backends, `allow_in_graph` functions, tensor subclasses and the rules of custom ops all run for real
while a graph is compiled. No guard covers what they read:

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * settings.gain    # the graph now holds that number

So Python stops before each of their instructions (`cpython/events.py`), and we look at its operands
(`instructions.py`, `calls.py`). What comes from outside the compile becomes a premise with a path that another process
can follow (`reads.py`), here `attribute(attribute(module('model'), 'settings'), 'gain')`.

Paths start at a module's name, or at a root: an object of the program's that torch holds (`roots.py`). An object
that has no path was made during the compile, from things that have one. The code of libraries is not observed. So
an object that is handed to it is fingerprinted whole, and a call of it must be known as pure, or be repeated at load.

A graph is not stored if its untraced code did anything else, or changed something that it also read.
"""
