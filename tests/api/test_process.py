"""A program sees the same process under torch alone, in a cold start and in a warm one."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NEED_NO_COMPILER = ["checks_of_distributions", "settings_of_the_process", "name_of_the_wrapper", "config_of_autograd"]


@pytest.mark.slow
def test_after_torch_compile_and_after_one_call(project):
    starts = (project.start(HERE / "process.py", tool, TMPDIR=project.folder) for tool in ("torch", "ours", "ours"))
    runs = map(project.finish, starts)
    plain, cold, warm = (json.loads(run.stdout.splitlines()[-1]) for run in runs)
    answers = [{name: seen["answer"] for name, seen in run.items()} for run in (plain, cold, warm)]
    raised = {name.split()[0] for name, answer in answers[0].items() if str(answer).startswith("raised")}
    assert raised == {"checks_that_were_turned_on_again"}
    for run in answers[1:]:
        assert {name: (answer, answers[0][name]) for name, answer in run.items() if answer != answers[0][name]} == {}
    assert not any(warm[f"{name} after 1 calls"]["has compiler"] for name in NEED_NO_COMPILER)


SAVING = """
    import cloudpickle, torch, magicache
    magicache.install()
    torch._dynamo.config.enable_aot_compile = True
    torch.manual_seed(0)
    layer = torch.compile(torch.nn.Linear(2, 2), backend="eager", fullgraph=True)
    torch.save(torch.nn.Sequential(layer, torch.nn.ReLU()), "model.pt")
    open("function.pickle", "wb").write(cloudpickle.dumps(torch.compile(lambda x: x + 1, backend="eager")))

    import shared
    outer = torch.compile(shared.outer, fullgraph=True, backend="aot_eager")
    outer.aot_compile(((torch.ones(2), layer), {})).save_compiled_function("outer.bin")
    print(shared.outer(torch.ones(2), layer).tolist())
"""
SHARED = """
    import torch

    @torch.compile(backend="eager")
    def inner(x):
        return x.sin()

    def outer(x, layer):
        return inner(layer(x)) + layer.bias
"""
LOADING = """
    import pickle, sys, torch
    sys.modules["magicache"] = None  # importing it fails
    import shared
    layer = torch.load("model.pt", weights_only=False)[0]
    assert type(layer) is torch._dynamo.OptimizedModule and layer.dynamo_ctx.fullgraph
    assert pickle.load(open("function.pickle", "rb"))(torch.ones(1)).item() == 2
    outer = torch.compiler.load_compiled_function(open("outer.bin", "rb"), f_globals=vars(shared))
    print(outer(torch.ones(2), layer).tolist())
"""


def test_what_a_program_saves_opens_with_torch_alone(project):
    for name, text in {"saving.py": SAVING, "shared.py": SHARED, "loading.py": LOADING}.items():
        project.write(name, text)
    saved = project.run("saving.py").stdout
    assert not [name for name in ("model.pt", "outer.bin") if b"magicache" in (project.folder / name).read_bytes()]
    assert project.run("loading.py").stdout == saved


def test_a_model_that_is_sent_to_a_child_process_is_cached_there(project):
    project.write(
        "main.py",
        """
        import pickle, torch, magicache
        from multiprocessing.reduction import ForkingPickler
        from tests.support.inside import report
        magicache.install()
        inner = torch.compile(torch.nn.ReLU(), backend="eager")
        model = torch.compile(torch.nn.Sequential(inner, torch.nn.Tanh()), backend="eager", fullgraph=True)
        torch.compile = lambda *args, **kwargs: 1 / 0  # in a child that has not called `install`, it is of no help
        assert pickle.loads(ForkingPickler.dumps(model))(torch.zeros(1)) == 0
        report()
        """,
    )
    cold, warm = (project.run("main.py").report for _ in range(2))
    assert cold["traced"] and (warm["traced"], warm["imported"], warm["stats"]["hits"]) == (0, [], 1)
