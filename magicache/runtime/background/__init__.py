"""MAGICACHE_ON_MISS=background: another process compiles a frame that missed, while this one runs it uncompiled.

Note [Compiling in the background]
A thread would share the GIL with the server, so a child does the work. It compiles that one frame and runs none of the
program's statements. The server then finds the variant in the store, and checks it like any other:

    request thread    copies the call, before it can change its arguments, and goes on uncompiled
    watcher thread    takes the key's lock, and starts the child unless another worker has stored something meanwhile;
                      sends it the call and what the program has done to the process; ends it at the deadline
    child             loads the copy, compiles, stores, and answers with one line

The child is always a new Python. A fork would have the server's memory for free, but also its signal handlers, and each
lock that another thread held at that moment. Neither OpenMP, nor CUDA, nor the client of an object store survives one.

The copy need not be perfect: where it differs in a way that counts, the server's check turns its variant down.
"""
