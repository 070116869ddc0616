"""Changes that no Python object of the program's shows: C++ kernels, torch's files, hashes and early variables."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

pytestmark = pytest.mark.slow
HEAD = """
    import os, sys, torch, magicache
    from tests.support.inside import report

    def compiled(function):
        return (torch.compile if sys.argv[1:] else magicache.compile)(function, backend="aot_eager")
"""
# It reads the gain from the environment, which stands for building it from other source.
LIBRARY = """
    #include <torch/csrc/autograd/custom_function.h>
    #include <torch/library.h>
    using namespace torch::autograd;

    struct Copy : Function<Copy> {
        static at::Tensor forward(AutogradContext*, at::Tensor x) { return x.clone(); }
        static variable_list backward(AutogradContext*, variable_list g) { return {g[0].mul(atoi(getenv("GAIN")))}; }
    };
    at::Tensor copy(const at::Tensor& x) { return Copy::apply(x); }

    TORCH_LIBRARY(native, m) { m.def("copy(Tensor x) -> Tensor", copy); }
    TORCH_LIBRARY_IMPL(aten, AutogradCPU, m) { m.impl("special_entr", copy); }
"""


def test_a_cpp_kernel_that_tracing_runs_is_never_served_stale(project):
    project.write("library.cpp", LIBRARY)
    paths = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{p}" for p in cpp_extension.library_paths()]
    build = ["g++", "-std=c++20", "-shared", "-fPIC", *paths, "library.cpp", "-o", "library.so", "-lc10", "-ltorch_cpu"]
    subprocess.run(build, cwd=project.folder, check=True)
    script = """
    functions = [lambda x: torch.ops.aten.special_entr(x)]
    if "GAIN" in os.environ:
        torch.ops.load_library("library.so")
        functions.append(lambda x: torch.ops.native.copy(x))
    x = torch.ones(1, requires_grad=True)
    report(slopes=[torch.autograd.grad(compiled(function)(x), x)[0].item() for function in functions])
    """
    project.write("main.py", HEAD + script)
    assert project.run("main.py").report["slopes"] == [-1]
    for gain in (2, 3):
        run = project.run("main.py", GAIN=gain)
        assert run.report["slopes"] == [gain, gain]
        assert "overridden by a C++ kernel" in run.stderr and "native::copy has a C++ kernel" in run.stderr


def test_a_file_of_torchs_that_is_edited_in_place_is_a_miss(project):
    """The project gets a torch of its own, made of links but for that file."""
    site = Path(torch.__file__).parents[1]
    for folder in ("torch", next(site.glob("torch-*.dist-info")).name):
        shutil.copytree(
            site / folder,
            project.folder / folder,
            copy_function=os.symlink,
            ignore=lambda *_: ["__pycache__", "include"],
        )
    helper = project.folder / "torch/_refs/__init__.py"
    text = helper.read_text()
    helper.unlink()
    project.write(
        "main.py", HEAD + "    report(torch=torch.__file__, value=compiled(lambda x: x.relu())(torch.ones(1)).item())"
    )
    runs = []
    for source in (text, text, text + "\n# edited\n"):
        helper.write_text(source)
        runs.append(project.run("main.py", PYTHONDONTWRITEBYTECODE="", MAGICACHE_LOG="info"))
    assert runs[0].report["torch"].startswith(str(project.folder))
    assert [bool(run.report["traced"]) for run in runs] == [True, False, True]
    assert "torch/_refs/__init__.py: its source changed" in runs[2].stderr


def test_the_order_of_a_set_that_traced_code_makes_is_that_of_this_process(project):
    script = """
    LETTERS = set("abcdef")

    def fold(x, letters):
        for letter in letters:
            x = 2 * x + ord(letter)
        return x

    functions = [lambda x: fold(x, {"a", "b", "c", "d", "e", "f"}), lambda x: fold(x, LETTERS - {"a"})]
    functions += [lambda x: fold(x, f"{LETTERS}"), lambda x: fold(x, set.difference(LETTERS, "b"))]
    report(values=[compiled(function)(torch.ones(1)).item() for function in functions])
    """
    project.write("main.py", HEAD + script)
    first, other, plain = (project.run(*command, PYTHONHASHSEED=seed).report["values"] for command, seed in (
        (["main.py"], 1), (["main.py"], 2), (["main.py", "torch"], 2)
    ))  # fmt: skip
    assert other == plain and first[0] != other[0] and first[1] != other[1]
    assert not project.run("main.py", PYTHONHASHSEED=1).report["traced"]
    assert "sort it" in project.run("main.py", PYTHONHASHSEED="random").stderr


def test_a_variable_that_is_set_after_torch_has_read_it_does_not_count(project):
    script = """
    import torch._dynamo
    os.environ["TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS"] = "1"
    compiled(lambda x: x * x.sum().int().item())(torch.ones(2))
    report()
    """
    project.write("main.py", HEAD + script)
    late, again = (project.run("main.py").report for _ in range(2))
    early = project.run("main.py", TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS=1).report
    assert late["traced"] and not again["traced"]
    assert early["traced"] and early["stats"]["misses"] == 1 < late["stats"]["misses"]
