"""MAGICACHE_ON_MISS=background: another process compiles a frame that missed, while this one runs it uncompiled.

Note [Compiling in the background]
A thread would share the GIL with the server, so a child does the work. It compiles that one frame and runs none of the
program's code. The server then finds the variant in the store, and checks it like any other:

    request thread    makes the child, or the bytes that it will need, and goes on uncompiled
    watcher thread    takes the key's lock, and starts the child unless another worker has stored something meanwhile
    child             compiles, stores, and answers with one line

The child is a fork, which has all that the server has. CUDA and the client of an object store do not survive a fork, so
with those it is a new process, which gets a copy of the frame without its weights.
"""
