"""A hit leaves Triton set up as Inductor does, and the key knows the CUDA software that shapes a compile."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from tests.cuda import outside

pytestmark = outside.needs_cuda
ALLOCATING = """
    import os, sys, threading, torch, magicache
    from tests.support.inside import report

    def mine(size, alignment, stream):
        return torch.empty(size, dtype=torch.int8, device="cuda")

    def whose():
        from triton.runtime import _allocation

        try:
            _allocation._allocator.get()(16, 16, None)
        except RuntimeError:
            return "nobody's"
        return "mine" if _allocation._allocator.get() is mine else "Inductor's"

    def in_a_thread(function):
        thread = threading.Thread(target=lambda: seen.append(function()))
        thread.start()
        thread.join()

    os.environ.pop("TRITON_CACHE_DIR", None)
    compile, x, seen = sys.modules[sys.argv[1]].compile, torch.ones(32, 32, device="cuda"), []
    first, second = compile(lambda x: x.sin()), compile(lambda x: x.cos())
    first(x)
    had_triton = "triton" in sys.modules
    in_a_thread(whose)  # which imports Triton, after a hit
    seen.append(whose())

    import triton
    from tests.cuda.kernels import copied_through_descriptors

    if torch.cuda.get_device_capability() >= (9, 0):
        copied_through_descriptors(x)
    for compiled in (first, second):  # a kernel that has run, and one that has not
        triton.set_allocator(mine)
        compiled(x)
        seen.append(whose())
    in_a_thread(lambda: (first(x), whose())[1])
    variables = [os.environ.get(name) for name in ("TRITON_CACHE_DIR", "TRITON_PTXAS_PATH")]
    report(seen=seen, had_triton=had_triton, variables=variables)
"""
TWO_FRAMES = """
    import os, sys, torch, magicache
    from tests.support.inside import report

    exec(os.environ.get("SETUP", ""))
    x = torch.ones(64, device="cuda")
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        step = magicache.compile(function, **eval(os.environ.get("KEYWORDS", "{}")))
        for _ in range(3):
            step(x)
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    has_graphs = bool(trees and trees.get_manager(0, create_if_none_exists=False))
    report(has_graphs=has_graphs, libdevice=os.environ.get("TRITON_LIBDEVICE_PATH"))
"""


def of_triton(path):
    return Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / path


def run(project, **settings):
    project.write("main.py", TWO_FRAMES)
    return project.run("main.py", **settings).report


def assert_hits(project, **settings):
    report = run(project, **settings, MAGICACHE_ON_MISS="error")
    assert (report["stats"]["hits"], report["traced"], report["imported"]) == (2, 0, [])
    return report


def why_it_misses(project, **settings):
    error = project.run("main.py", check=False, MAGICACHE_ON_MISS="error", **settings).stderr.splitlines()[-1]
    assert "CacheMissError" in error
    return error


def test_a_hit_sets_tritons_allocator_and_variables_where_and_when_inductor_does(project):
    project.write("main.py", ALLOCATING)
    plain, _, warm = (project.run("main.py", tool).report for tool in ("torch", "magicache", "magicache"))
    assert (warm["stats"]["hits"], warm["traced"], warm["had_triton"]) == (2, 0, False)
    assert warm["seen"] == plain["seen"] and warm["seen"][:2] == ["nobody's", "Inductor's"]
    assert warm["variables"] == plain["variables"]


@pytest.mark.skipif(not hasattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled"), reason="Inductor does not ask")
def test_a_process_without_the_caching_allocator_gets_no_cuda_graphs(project):
    graphs = {"KEYWORDS": {"mode": "reduce-overhead"}}
    assert run(project, **graphs)["has_graphs"]
    assert "caching allocator on → off" in why_it_misses(project, **graphs, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert not run(project, **graphs, SETUP="torch.cuda.init(); torch.cuda.caching_allocator_enable(False)")[
        "has_graphs"
    ]
    assert not assert_hits(project, **graphs, PYTORCH_NO_CUDA_MEMORY_CACHING=1)["has_graphs"]


@outside.needs_double
def test_another_cudnn_misses(project):
    run(project)
    assert f"cuDNN {torch.backends.cudnn.version()} → 99900" in why_it_misses(project, CUDA_DOUBLE_CUDNN=99900)


def test_a_chosen_ptxas_is_known_by_its_contents_also_to_each_kernel(project):
    paths = [project.folder / name for name in ("here", "there", "other")]
    for path, flags in zip(paths, ("", "", "-O1"), strict=True):
        path.write_text(f'#!/bin/sh\nexec {of_triton("bin/ptxas")} {flags} "$@"\n')
        path.chmod(0o755)
    run(project, TRITON_PTXAS_PATH=paths[0])
    assert_hits(project, TRITON_PTXAS_PATH=paths[1])
    assert "ptxas" in why_it_misses(project)
    assert run(project, SETUP=f"import triton; triton.knobs.nvidia.ptxas = '{paths[2]}'")["stats"]["graph_misses"] == 2
    assert outside.cli(project, "explain")["reused"]["kernels"] == 0


def test_the_libdevice_that_inductor_chooses_is_known_by_its_contents(project):
    homes = [project.folder / name for name in ("here", "there", "other")]
    copies = [home / "nvvm" / "libdevice" / "libdevice.10.bc" for home in homes]
    for copy in copies:
        copy.parent.mkdir(parents=True)
        shutil.copy(of_triton("lib/libdevice.10.bc"), copy)
    copies[2].write_bytes(b"another release")
    exact = {"KEYWORDS": {"options": {"emulate_precision_casts": True}}}
    if run(project, **exact, CUDA_HOME=homes[0])["libdevice"]:  # else this Inductor leaves it to Triton
        assert assert_hits(project, **exact, CUDA_HOME=homes[1])["libdevice"] == str(copies[1])
        assert "libdevice" in why_it_misses(project, **exact, CUDA_HOME=homes[2])
    assert "libdevice" in why_it_misses(project, **exact, CUDA_HOME=homes[0], TRITON_LIBDEVICE_PATH=copies[2])
