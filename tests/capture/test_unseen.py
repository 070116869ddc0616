"""Each row of the changes that go unseen is true, and `extra_key` cures it. When one is fixed, its row must go."""

import re
import subprocess

import pytest
from torch.utils import cpp_extension

from tests.support.cases import assert_hit, assert_stored, names_in
from tests.support.project import ROOT

pytestmark = pytest.mark.slow
# It reads the run from the environment, which stands for building it from other source.
LIBRARY = """
    #include <torch/csrc/autograd/custom_function.h>
    #include <torch/library.h>
    using namespace torch::autograd;

    struct Copy : Function<Copy> {
        static at::Tensor forward(AutogradContext*, at::Tensor x) { return x.clone(); }
        static variable_list backward(AutogradContext*, variable_list g) { return {g[0].mul(atoi(getenv("RUN")))}; }
    };
    at::Tensor copy(const at::Tensor& x) { return Copy::apply(x); }

    TORCH_LIBRARY(unseen, m) { m.def("copy(Tensor x) -> Tensor", copy); }
    TORCH_LIBRARY_IMPL(aten, AutogradCPU, m) { m.impl("special_entr", copy); }
"""


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    project.write("library.cpp", LIBRARY)
    paths = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{p}" for p in cpp_extension.library_paths()]
    build = ["g++", "-std=c++20", "-shared", "-fPIC", *paths, "library.cpp", "-o", "library.so", "-lc10", "-ltorch_cpu"]
    subprocess.run(build, cwd=project.folder, check=True)
    late = {"TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS": 1}
    names, library = names_in("unseen"), project.folder / "library.so"
    return [
        project.cases("unseen", *names[:-1], CPP_LIBRARY=library, **settings)
        | project.cases("unseen", names[-1], **settings, **(late if settings["RUN"] == 2 else {}))
        for settings in ({"RUN": 1}, {"RUN": 2}, {"RUN": 2, "VERSION": "new"})
    ]


@pytest.mark.parametrize("name", names_in("unseen"))
def test_a_listed_change_is_served_stale_until_extra_key_changes(runs, name):
    first, changed, cured = (run[name] for run in runs)
    assert_stored(first)
    assert_hit(changed)
    assert_stored(cured)
    assert changed["numbers"] == first["numbers"]
    assert (cured["numbers"], cured["stats"]["misses"]) != (first["numbers"], first["stats"]["misses"])


def test_every_row_has_a_case(runs):
    section = (ROOT / "docs/limits.md").read_text().split("## Changes that go unseen")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:]
    starts = [report["facts"]["row"] for report in runs[0].values()]
    assert all(row.startswith(start) for row, start in zip(rows, starts, strict=True))
