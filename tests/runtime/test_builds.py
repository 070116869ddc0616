"""The C++ compiler works while Python goes on, and a compile leaves neither a process nor a stand-in behind."""

import shutil

import pytest

from tests.support.project import Project

pytestmark = pytest.mark.slow

# A g++ that first runs the shell commands in ON_KERNEL or ON_TEST, with the file that it builds in $1.
COMPILER = """\
    #!/bin/sh
    wait_for() {{
        for _ in $(seq 1800); do [ -e "{folder}/$1" ] && return; sleep 0.1; done
        exit 1
    }}
    mark() {{ echo >> "{folder}/$1"; }}
    case "$1" in
        *.main.cpp) {on_kernel};;
        *.cpp) if grep -q __avx_chk_kernel "$1"; then {on_test}; fi;;
    esac
    exec {real} "$@"
"""
PIECES = """
    import torch, magicache
    from tests.support.inside import report

    class Block(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x) * 2 + 1
            return x.sin() if self.is_method else torch.sin(x)

    blocks = [Block(8, 8) for _ in range(2)]
    for block, is_method in zip(blocks, SPELLINGS):
        block.is_method = is_method
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), *blocks, torch.nn.Tanh())
    x = torch.randn(4, 8, requires_grad=True)
    results = [call(x).sum() for call in (magicache.compile(model, split_blocks=True), model)]
    assert torch.allclose(*(torch.autograd.grad(result, x)[0] for result in results), atol=1e-5)

    from torch._inductor.codecache import PyCodeCache

    kernels = [value for module in PyCodeCache.modules for name, value in vars(module).items() if "fused" in name]
    report(kernels=sorted({type(kernel).__name__ for kernel in kernels}))
"""
WAITING = """
    import os, time, psutil, torch, magicache
    from tests.support.inside import report

    @torch.compiler.assume_constant_result
    def has_started():
        for _ in range(1800):
            if os.path.exists("started"):
                return True
            time.sleep(0.1)
        raise RuntimeError("no test of the CPU was built during the trace")

    def step(x):
        return BODY if has_started() else None

    x = torch.randn(64)
    assert torch.allclose(magicache.compile(step)(x), step(x))
    report(children=len(psutil.Process().children(recursive=True)))
"""


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """One path for all tests, as torch precompiles its header for each."""
    return tmp_path_factory.mktemp("compiler") / "g++"


def with_compiler(project, compiler, on_kernel=":", on_test=":"):
    fields = {"folder": project.folder, "real": shutil.which("g++"), "on_kernel": on_kernel, "on_test": on_test}
    project.write(compiler, COMPILER.format(**fields))
    compiler.chmod(0o755)
    return {"CXX": compiler, "TORCHINDUCTOR_COMPILE_THREADS": 16}


@pytest.fixture
def alone(tmp_path):
    """A project with an empty cache folder for torch."""
    return Project(tmp_path, tmp_path / "torch")


def test_the_kernels_of_forward_backward_and_all_pieces_are_built_at_once(alone, compiler):
    settings = with_compiler(alone, compiler, on_kernel='grep -q tanh "$1" && mark head; wait_for head')
    alone.write("main.py", PIECES.replace("SPELLINGS", "[True, True]"))
    cold = alone.run("main.py", **settings).report
    assert (cold["stats"]["graph_misses"], cold["stats"]["fallbacks"]) == (3, 0)
    assert cold["kernels"] == ["builtin_function_or_method"]
    warm = alone.run("main.py", new_machine=True, CXX=compiler).report
    assert warm["stats"]["hits"] == 1 and not warm["traced"]


def test_a_piece_is_loaded_from_an_earlier_one_whose_kernels_were_still_being_built(project):
    project.write("main.py", PIECES.replace("SPELLINGS", "[True, False]"))
    stats = project.run("main.py").report["stats"]
    assert (stats["graph_misses"], stats["graph_hits"]) == (3, 1)


def test_a_failed_build_raises_what_torch_raises_and_stores_no_graph(alone, compiler):
    program = """
        import torch, magicache
        from tests.support.inside import report

        errors = []
        for compile in (magicache.compile, torch.compile):
            try:
                compile(lambda x: x.sin())(torch.ones(4))
            except Exception as error:
                errors.append([type(error).__name__, type(error.inner_exception).__name__])
        report(errors=errors)
    """
    alone.write("main.py", program)
    ours, torchs = alone.run("main.py", **with_compiler(alone, compiler, on_kernel="exit 1")).report["errors"]
    assert ours == torchs == ["InductorError", "CppCompileError"]
    assert not list(alone.cache.glob("v1/blobs/*/*"))


def test_the_tests_of_the_cpu_are_built_once_and_during_the_trace(alone, compiler):
    settings = with_compiler(alone, compiler, on_test='mark started; mark "$(basename "$1").built"')
    alone.write("main.py", WAITING.replace("BODY", "x.sin()"))
    assert alone.run("main.py", **settings).report["stats"]["graph_misses"] == 1
    assert {path.read_text() for path in alone.folder.glob("*.built")} == {"\n"}
    assert any("at::vec" in path.read_text() for path in alone.torch_cache.glob("*/*.main.cpp"))


def test_a_test_of_the_cpu_that_nothing_needed_is_stopped(alone, compiler):
    settings = with_compiler(alone, compiler, on_test="mark started; wait_for nothing")
    alone.write("main.py", WAITING.replace("BODY", "x"))
    assert alone.run("main.py", **settings | {"TORCHINDUCTOR_COMPILE_THREADS": 1}).report["children"] == 0
