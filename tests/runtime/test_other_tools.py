"""magicache stays out of the way of vLLM, backends with caches of their own, import hooks and coverage.py."""

import json
import sys

import pytest

UNDER_RUN = ("-m", "magicache", "run", "--", sys.executable)


def test_the_calls_of_vllm_are_left_to_torch_and_run_says_so(project):
    package = """
        import torch

        def compile_all(function, module):
            module.compile(backend="eager")
            decorator = torch.compile(backend="eager")
            return [torch.compile(function, backend="eager"), decorator(function), module._compiled_call_impl]
        """
    script = """
        import torch, vllm

        def is_torchs(wrapper):
            return wrapper.__globals__["__name__"].startswith("torch.")

        print([*map(is_torchs, vllm.compile_all(lambda x: x + 1, torch.nn.ReLU()))])
        print(is_torchs(torch.compile(lambda x: x + 1)))
        """
    project.write("vllm.py", package)
    project.write("main.py", script)
    run = project.run(*UNDER_RUN, "main.py", MAGICACHE_ON_MISS="strict")
    assert run.stdout == "[True, True, True]\nFalse\n"
    assert run.stderr.splitlines() == [
        "magicache: warning: vLLM has a compile cache of its own, so torch.compile works without the cache",
        "magicache: nothing was cached, and torch.compile did the work: vLLM has a compile cache of its own",
    ]


@pytest.mark.slow
def test_a_backend_can_save_what_standalone_compile_returns(project):
    script = """
        import tempfile, torch, torch._inductor, magicache
        from tests.support.inside import report

        def backend(graph, inputs):
            print("the backend ran")
            compiled = torch._inductor.standalone_compile(graph, inputs, dynamic_shapes="from_graph")
            with tempfile.TemporaryDirectory() as folder:
                compiled.save(path=f"{folder}/artifact")
                return torch._inductor.CompiledArtifact.load(path=f"{folder}/artifact")

        x = torch.randn(4, 4)
        torch.testing.assert_close(magicache.compile(lambda x: x @ x, backend=backend)(x), x @ x)
        """
    project.write("main.py", script)
    assert "is compiled at each start" in project.run("main.py").stderr
    assert project.run("main.py").stdout.count("the backend ran") == 1


@pytest.mark.slow
def test_a_graph_that_cannot_be_stored_is_not_watched_again_until_its_code_changes(project):
    script = """
        import sys, torch, magicache, helper
        from tests.support.inside import report

        def backend(graph, inputs):
            helper.note()
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def tools():
            monitoring = getattr(sys, "monitoring", None)
            print("watched" if sys.gettrace() or (monitoring and monitoring.get_tool(4)) else "free")

        helper.tools = tools
        assert magicache.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
        report()
        """
    project.write("main.py", script)
    project.write("helper.py", "import time\ndef note(): time.time(), tools()")
    first, second = project.run("main.py"), project.run("main.py")
    assert (first.stdout.split()[0], second.stdout.split()[0]) == ("watched", "free")
    for run in (first, second):
        assert "time.time" in run.stderr and "torch's own graph caches are off for it too" in run.stderr
    project.write("helper.py", "def note(): pass")
    assert "magicache: warning" not in project.run("main.py").stderr
    assert project.run("main.py").report["traced"] == 0


@pytest.mark.long
def test_a_patch_that_an_import_hook_makes_to_inductor_is_watched_in_the_first_compile(project):
    library = """
        import os, sys
        from magicache.startup.import_hook import after_import

        def patch():
            module = sys.modules["torch._inductor.fx_passes.post_grad"]
            original = module.remove_noop_ops

            def remove_noop_ops(graph):
                for node in graph.find_nodes(op="call_function", target=module.aten.sin.default):
                    node.target = getattr(module.aten, os.environ["OP"]).default
                return original(graph)

            module.remove_noop_ops = remove_noop_ops

        after_import("torch._inductor.fx_passes.post_grad", patch)
        """
    script = """
        import os, torch, magicache, library
        from tests.support.inside import report

        x = torch.randn(4)
        torch.testing.assert_close(magicache.compile(lambda x: x.sin())(x), getattr(x, os.environ["OP"])())
        report()
        """
    project.write("library.py", library)
    project.write("main.py", script)
    cold, warm, _ = (project.finish(project.start("main.py", OP=op)) for op in ("cos", "cos", "sin"))
    assert "compiled at each start" not in cold.stderr
    assert warm.report["traced"] == 0, warm.stderr


@pytest.mark.slow
def test_coverage_counts_the_callers_lines_after_a_watched_compile(project):
    pytest.importorskip("coverage")
    script = """
        import enum, torch, magicache

        class Mode(enum.Enum):
            FAST = 1
            def __bool__(self): return True

        def backend(graph, inputs): return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def main():
            y = magicache.compile(lambda x: x.sin() + Mode.FAST.value, backend=backend)(torch.ones(3))
            after = y + 1
            return after

        main()
        done = True
        """
    project.write("main.py", script)
    assert "magicache: warning" not in project.run("-m", "coverage", "run", "--include=main.py", "main.py").stderr
    project.run("-m", "coverage", "json", "-o", "lines.json")
    assert json.loads((project.folder / "lines.json").read_text())["files"]["main.py"]["missing_lines"] == []
