import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch._inductor import compile_fx

from magicache.cpython.undo import collector_paused
from magicache.torch_compat.patches import patched


@pytest.fixture
def original(monkeypatch):
    monkeypatch.setattr(compile_fx, "fx_codegen_and_compile", lambda: "torch's")
    return compile_fx.fx_codegen_and_compile


def ours():
    return patched({"torch._inductor.compile_fx:fx_codegen_and_compile": lambda original: f"ours, around {original()}"})


def test_a_patch_is_for_its_own_thread_and_is_undone_after_an_error(original):
    with pytest.raises(KeyError), ours(), ThreadPoolExecutor() as pool:
        assert compile_fx.fx_codegen_and_compile() == "ours, around torch's"
        assert pool.submit(compile_fx.fx_codegen_and_compile).result() == "torch's"
        raise KeyError
    assert compile_fx.fx_codegen_and_compile is original


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_compile_has_torch_as_it_was(original):
    inside, forked = threading.Event(), threading.Event()

    def compiling():
        with collector_paused(), ours():
            inside.set()
            forked.wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(compiling)
        inside.wait()
        if not (pid := os.fork()):
            os._exit(not (gc.isenabled() and compile_fx.fx_codegen_and_compile is original))
        forked.set()
    assert os.waitpid(pid, 0)[1] == 0
