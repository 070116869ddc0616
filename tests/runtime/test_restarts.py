"""Whole scripts, run again and again on one store."""

import json
import shutil

import pytest

SCRIPT = """
    import sys, torch, magicache
    from torch import nn
    from tests.support.inside import report

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = magicache.compile(Model(4, 4), backend="aot_eager")
    right = True
    for rows in map(int, sys.argv[1:] or [2]):
        x = torch.randn(rows, 4)
        right &= torch.allclose(model(x), Model.forward(model, x), atol=1e-6)
    assert right
    report()
"""


@pytest.fixture
def project(project):
    project.write("main.py", SCRIPT)
    return project


def stored(project):
    """The records and blobs, but for the records of calls."""
    files = {path: path.read_bytes() for part in ("variants", "blobs") for path in project.cache.glob(f"v1/{part}/*/*")}
    return {path: content for path, content in files.items() if b'"frame":"<calls>"' not in content}


def test_a_comment_and_a_moved_checkout_keep_the_hit_and_ls_shows_it(project):
    project.run("main.py")
    (project.folder / "moved").mkdir()
    project.write("moved/main.py", "\n    # A remark that moves every line.\n" + SCRIPT)
    warm = project.run("moved/main.py", new_machine=True, POD_NAME="worker-7", MAGICACHE_LOG="info")
    assert (warm.report["traced"], warm.report["stats"]["hits"], warm.report["imported"]) == (0, 1, [])
    assert "Model: loaded __main__.Model.forward" in warm.stderr
    assert [row["tag"] for row in json.loads(project.run("-m", "magicache", "ls", "--json").stdout)] == ["Model"]


def test_an_edit_to_code_that_did_not_run_keeps_the_hit_of_each_size(project):
    script = SCRIPT.replace("def forward(self, x):", "def forward(self, x):\n            'Squashes.'")
    project.write("main.py", script)
    project.run("main.py", 3, 5)
    added = "class Model(nn.Linear):\n        LIMIT = 3\n        def unused(self): return 1"
    script = script.replace("class Model(nn.Linear):", added).replace("Squashes", "Projects, and then squashes")
    project.write("main.py", script + "    UNRELATED = 1\n    def version(): return 2\n")
    edited = project.run("main.py", 3, 5, 7).report
    assert (edited["traced"], edited["stats"]["hits"], edited["imported"]) == (0, 2, [])


SERVER = """
    import sys, torch, magicache
    from tests.support.inside import report

    GAIN = 2
    if __name__ == "__main__" and sys.argv[1:]:
        GAIN = int(sys.argv[1])

    @torch.compiler.allow_in_graph
    def scaled(x):
        return x * GAIN

    class Scale(torch.nn.Module):
        def forward(self, x):
            return scaled(x) + GAIN

    def imports_itself(x):
        import server
        return x * server.GAIN

    x, model = torch.ones(1), magicache.compile(torch.nn.Sequential(Scale()), backend="eager")
    report(got=[model(x).item(), model(x).item(), magicache.compile(Scale(), backend="aot_eager")(x).item()])
    if "--again" in sys.argv or __name__ != "__main__":
        report(got=magicache.compile(imports_itself, backend="aot_eager")(x).item())
"""


def test_what_was_built_by_importing_a_file_serves_it_as_the_script(project):
    project.write("server.py", SERVER)
    project.write("build.py", "import server")
    project.run("build.py")
    [same] = project.run("server.py").reports
    assert (same["got"], same["traced"], same["stats"]["hits"]) == ([4, 4, 4], 0, 2)
    assert project.run("server.py", 3).report["got"] == [6, 6, 6]
    # An import of the script runs the file anew, and there GAIN is 5.
    project.write("server.py", SERVER.replace("GAIN = 2", "GAIN = 5"))
    assert project.run("server.py", 2, "--again").report["got"] == 5


def test_another_version_of_the_artifacts_trusts_no_earlier_variant(project):
    project.run("main.py")
    project.write(
        "later.py", "import magicache.keys.factors as f\nf.ARTIFACT_VERSION += 1\nexec(open('main.py').read())"
    )
    assert "an older magicache stored it" in project.run("later.py", MAGICACHE_ON_MISS="error", check=False).stderr


@pytest.mark.slow
def test_six_cold_processes_at_once_compile_once(project):
    reports = [project.finish(process).report for process in [project.start("main.py") for _ in range(6)]]
    assert sorted(bool(report["traced"]) for report in reports) == [False] * 5 + [True]
    assert sum(report["stats"]["graph_misses"] for report in reports) == 1


def test_damaged_entries_are_a_miss_and_get_replaced(project):
    project.run("main.py")
    for path in project.cache.glob("v1/blobs/*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    repaired = project.run("main.py")
    assert repaired.report["traced"]
    assert "damaged" in repaired.stderr
    assert not project.run("main.py").report["traced"]


def test_modes(project):
    missed = project.run("main.py", MAGICACHE_ON_MISS="error", check=False)
    assert "CacheMissError: Model: __main__.Model.forward would have to be compiled" in missed.stderr
    for mode in ("readonly", "off"):
        assert project.run("main.py", MAGICACHE_MODE=mode).report["traced"]
        assert not stored(project)
    project.run("main.py")
    before = stored(project)
    assert not project.run("main.py", MAGICACHE_MODE="readonly").report["traced"]
    assert stored(project) == before
    assert project.run("main.py", MAGICACHE_MODE="refresh").report["stats"]["graph_misses"] == 1
    assert stored(project) != before
    assert sum("variants" in path.parts for path in stored(project)) == sum("variants" in path.parts for path in before)


def test_a_compiler_variable_is_in_the_key_and_where_torch_caches_is_not(project):
    project.run("main.py")
    assert not project.run("main.py", TORCHINDUCTOR_COMPILE_THREADS=3, TORCHINDUCTOR_FX_GRAPH_CACHE=0).report["traced"]
    changed = project.run("main.py", TORCHINDUCTOR_MAX_AUTOTUNE=1, MAGICACHE_ON_MISS="error", check=False)
    assert "$TORCHINDUCTOR_MAX_AUTOTUNE unset → set" in changed.stderr


@pytest.mark.parametrize("aot", [1, 0])
def test_a_service_with_varying_shapes_settles_on_two_variants(project, aot):
    compiled = [
        project.run("main.py", *sizes, MAGI_COMPILE_AOT=aot).report["stats"]["graph_misses"]
        for sizes in ([3], [5], [7, 3, 11])
    ]
    assert compiled == [1, 1, 0]


def test_a_decorated_model_works_inside_torch_compile_and_beside_it(project):
    project.write(
        "nested.py",
        """
        import torch, magicache
        from torch import nn
        from tests.support.inside import report, traced

        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        model, x = magicache.compile(Model(4, 4), backend="aot_eager"), torch.randn(2, 4)
        want = Model.forward(model, x)
        assert torch.allclose(model(x), want)
        alone, graphs = traced(), []

        def backend(module, inputs):
            graphs.append(module)
            return module.forward

        assert torch.allclose(torch.compile(lambda x: model(x) + 1, backend=backend, fullgraph=True)(x), want + 1)
        other = Model(4, 4)
        assert torch.allclose(torch.compile(other, backend=backend)(x), other(x))
        assert torch.allclose(torch.compile(magicache.compile(lambda x: -x, backend="eager"), fullgraph=True)(x), -x)
        report(alone=alone, graphs=len(graphs))
        """,
    )
    project.run("nested.py")
    warm = project.run("nested.py").report
    assert (warm["alone"], warm["graphs"]) == (0, 2)


def test_after_a_hit_it_notices_what_torch_compile_notices(project):
    project.write(
        "later.py",
        """
        import sys, torch, magicache
        from torch import nn
        from tests.support.inside import report, traced

        GAIN = 2

        class Act(nn.Module):
            def forward(self, x):
                return x.sin() * GAIN

        model, x = magicache.compile(nn.Sequential(nn.Linear(4, 4), Act()), backend="aot_eager"), torch.randn(2, 4)

        def check():
            assert torch.allclose(model(x), nn.Sequential.forward(model, x))

        check()
        first = traced()
        if sys.argv[1:] == ["reset"]:
            Act.forward = lambda self, x: x.cos()
            torch.compiler.reset()
            check()
        elif sys.argv[1:]:
            GAIN = 3
            check()
            model[0].bias = None
            check()
            model[0].register_forward_hook(lambda module, args, out: -out)
            check()
            model.double()
            x = x.double()
            check()
        report(first=first)
        """,
    )
    project.run("later.py")
    for change in ("state", "reset"):
        assert project.run("later.py", change).report["first"] == 0


def test_install_caches_torch_compile_and_module_compile(project):
    project.write(
        "unchanged.py",
        """
        import copy, torch, magicache
        from torch import nn
        from tests.support.inside import compiler_modules, report

        magicache.install()

        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        class Other(nn.Linear):
            def forward(self, x):
                return super().forward(x).relu()

        x, plain, in_place = torch.randn(2, 4), Model(4, 4), Other(4, 4)
        model = torch.compile(plain, backend="aot_eager")
        assert list(model.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"] and model.in_features == 4
        assert torch.allclose(model(x), plain(x)) and torch.allclose(copy.deepcopy(model)(x), plain(x))
        assert not model.eval().training and not plain.training
        in_place.compile(backend="aot_eager")
        assert torch.allclose(in_place(x), in_place.forward(x))
        assert torch.allclose(torch.compile(backend="eager")(lambda x: x.cos())(x), x.cos())
        report()
        import torch._dynamo
        assert isinstance(model, torch._dynamo.OptimizedModule)
        """,
    )
    assert project.run("unchanged.py").report["stats"]["misses"] == 3
    warm = project.run("unchanged.py").report
    assert (warm["traced"], warm["stats"]["hits"], warm["imported"]) == (0, 3, [])


def test_an_untested_torch_release_gets_jit_and_one_warning(project):
    project.write("future.py", "import torch\ntorch.__version__ = type(torch.__version__)('3.4.0')\nimport main\n")
    project.run("future.py")
    warm = project.run("future.py")
    assert (warm.report["stats"]["hits"], warm.report["stats"]["graph_hits"]) == (0, 1)
    assert warm.report["traced"] and warm.stderr.count("not a tested release") == 1
    assert [path for path in project.cache.glob("v1/variants/*/*") if b'"kind":"aot"' in path.read_bytes()] == []
    project.run("main.py")
    assert not project.run("main.py").report["traced"]  # so it was the release that kept the frame from being stored


@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(project):
    from tests.support.project import ROOT

    source, site = project.folder / "source", project.folder / "site"
    shutil.copytree(ROOT / "magicache", source / "magicache", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    project.run("-m", "pip", "install", "--no-deps", "--target", site, source)
    script = SCRIPT.replace(
        "from tests.support.inside import report", "report = lambda: print(magicache.__file__, magicache.stats())"
    )
    project.write("main.py", script)
    project.run("main.py", PYTHONPATH=site)
    warm = project.run("main.py", PYTHONPATH=site).stdout
    assert warm.startswith(str(site))
    assert "'hits': 1" in warm


PROBES = """
    import functools, importlib.util, os, torch

    def __getattr__(name):  # as a lazy module answers
        if name != "__version__":
            raise AttributeError(name)
        return "1.0"

    @functools.cache
    @torch.compiler.assume_constant_result
    def is_available(name, *, otherwise):
        return importlib.util.find_spec(name) is not None or otherwise

    @torch.compiler.assume_constant_result
    def gains():
        return torch.full((2,), float(len(os.listdir("gains"))))
"""
USES_PROBES = """
    import sys, torch, magicache
    from tests.support.inside import report
    sys.path.append("site-packages")
    import probes

    def model(x):
        return x * probes.gains() + probes.is_available("speedups", otherwise=False)

    report(got=magicache.compile(model, backend="aot_eager")(torch.ones(2)).tolist())
"""


@pytest.mark.slow
def test_a_packages_question_about_what_is_installed_is_asked_again(project):
    (project.folder / "site-packages" / "probes").mkdir(parents=True)
    (project.folder / "gains").mkdir()
    project.write("site-packages/probes/__init__.py", PROBES)
    project.write("main.py", USES_PROBES)
    assert project.run("main.py").report["got"] == [0, 0]
    warm = project.run("main.py").report
    assert (warm["got"], warm["traced"]) == ([0, 0], 0)
    project.write("gains/one", "")
    other = project.run("main.py").report
    assert (other["got"], other["stats"]["misses"]) == ([1, 1], 1)
    project.write("site-packages/speedups.py", "")
    changed = project.run("main.py", MAGICACHE_LOG="info")
    assert changed.report["got"] == [2, 2]
    assert "('speedups', otherwise=False)" in changed.stderr, changed.stderr
