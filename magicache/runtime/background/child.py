"""The process that compiles one frame for a server. See Note [Compiling in the background]."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from magicache.config import Options, Settings
from magicache.errors import log
from magicache.policy import Policy
from magicache.record import Record
from magicache.runtime import bound
from magicache.runtime.background import copying
from magicache.runtime.search import Searcher
from magicache.store import open_store
from magicache.torch_compat import frame_hook
from magicache.torch_compat.protocols import DynamosState, Frame

DONE = "done"  # any other answer says what went wrong
NOT_LOADED = "its copy could not be loaded: "  # starts such an answer
_FLOAT = re.compile(r"-?\d+[.e][\d.e+-]+")  # as a fingerprint spells it
_POLL_SECONDS = 0.1


class Order(Record):
    """Tells a child process what to compile a frame with."""

    options: Options
    settings: Settings
    tag: str
    dynamic_dims: list[tuple[torch.Tensor, int]]


class _Finished(BaseException):
    """Leaves the frame before any of the program's code runs."""


def main(descriptor: int, server: int) -> NoReturn:
    """Run the child, which reads a copy of the frame from the socket with this descriptor, and answers there."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the server ignores it, no compiler's exit code could be read
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    channel, answer = Connection(descriptor), NOT_LOADED
    try:
        Settings.from_environment()  # for the level of the log
        call, order = copying.load(channel)
        answer = ""
        _compile_call(call, order)
        answer = DONE
    except BaseException as error:
        log.debug("the compile in the background failed", exc_info=True)
        answer += f"{type(error).__name__}: {error}".partition("\n")[0]
    with contextlib.suppress(OSError):
        channel.send(answer)
    os._exit(0)


def _end_with(server: int) -> None:
    """Kill this child and its compilers once the server has gone."""
    while os.getppid() == server:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _compile(frame: Frame, order: Order, dynamos_state: DynamosState) -> frame_hook.Answer | None:
    """Compile and store the frame. Return Dynamo's answer, or None if the store has the frame by now."""
    options, settings, store = order.options, order.settings, open_store(order.settings)
    search = Searcher(options, settings.cpu, Policy.of(settings, aot=True), store).first(frame, order.tag)
    if search.found:
        return None
    from magicache.runtime.miss import FrameCompiler

    for variant, check in search.others:  # a float that the server has seen change becomes dynamic, as a size does
        if check.difference and _FLOAT.fullmatch(str(check.difference.now)):
            check.only_shapes = True
            search = search.replace(seen_by_the_server=search.seen_by_the_server | {variant.id})
    compiler = FrameCompiler(options, settings, store, bound.Bound())
    answer = compiler.compile(search, dynamos_state, lambda: order.dynamic_dims)
    store.flush()
    return answer


def _compile_call(call: functools.partial[Any], order: Order) -> None:
    """Compile the frame of a call, and run its graph on placeholders, since Triton's kernels are tuned as they run."""

    def on_frame(frame: Frame, *dynamos_state: object) -> frame_hook.Answer | None:
        if frame.f_code is not call.func.__code__:  # a helper of the compiled bytecode
            return frame_hook.skip_once(under_it_too=True)
        answer = _compile(frame, order, dynamos_state)
        from magicache.torch_compat.compiler.dynamo import GRAPH

        names = answer.guarded_code.code.co_names if answer and answer.guarded_code else ()
        name = next((name for name in names if name.startswith(GRAPH)), None)
        if name is None or not torch.cuda.is_initialized():
            raise _Finished
        graph = frame.f_globals[name]

        def run_and_finish(*inputs: object) -> NoReturn:
            graph(*inputs)
            raise _Finished

        frame_hook.shield(run_and_finish.__code__)
        frame.f_globals[name] = run_and_finish
        return answer

    with contextlib.suppress(_Finished):
        prior = frame_hook.set_callback(on_frame)
        try:
            call()
        finally:
            frame_hook.set_callback(prior)
    open_store(order.settings).flush()
