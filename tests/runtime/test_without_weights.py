"""A build from meta or fake weights stores what the real model loads."""

import sys

import pytest

NET = """
    import contextlib, os, resource, sys, torch, magicache
    from torch import nn
    from tests.support.inside import report

    class Net(nn.Module):
        def __init__(self, width=16, layers=2):
            super().__init__()
            self.embedding, self.head = nn.Embedding(10, width), nn.Linear(width, 10, bias=False)
            self.head.weight = self.embedding.weight
            self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
            self.register_buffer("cache", torch.zeros(3, width))
            self.order = torch.arange(3)

        def forward(self, ids):
            x = self.embedding(ids)
            self.cache[self.order] = x.detach()
            for block in self.blocks:
                x = block(x).tanh()
            print(end="")
            return self.head(x)

    def making(kind):
        fake = torch._subclasses.FakeTensorMode
        return {"meta": lambda: torch.device("meta"), "fake": fake, "real": contextlib.nullcontext}[kind]()

    def step(model, device="cpu"):
        output = model(torch.arange(3, device=device))
        output.square().sum().backward()
        return output
"""
REAL = """
    from net import *
    model = Net()
    eager = step(model), model.head.weight.grad
    model.zero_grad()
    ours = step(magicache.compile(model, backend=os.environ.get("BACKEND", "aot_eager"))), model.head.weight.grad
    report(is_right=all(torch.allclose(a, b, atol=1e-4, rtol=1e-4) for a, b in zip(ours, eager)))
"""


@pytest.fixture
def project(project):
    project.write("net.py", NET)
    project.write("real.py", REAL)
    return project


def run(project, code, *arguments, **settings):
    project.write("main.py", f"\n        from net import *{code}")
    return project.run("main.py", *arguments, **settings)


def assert_real_model_hits(project, **settings):
    real = project.run("real.py", MAGICACHE_ON_MISS="strict", **settings).report
    assert real["is_right"] and real["stats"]["hits"] == 2 and not real["traced"] and real["imported"] == []


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("meta", "aot_eager"), ("fake", "aot_eager"), pytest.param("meta", "inductor", marks=pytest.mark.slow)],
)
def test_the_real_model_hits_and_the_built_one_gets_its_own_tensors_back(project, kind, backend):
    code = """
        with making(sys.argv[1]):
            model = magicache.compile(Net(), backend=os.environ["BACKEND"])
        own = [model.head.weight, model.cache, model.order]
        with magicache.without_weights(model, device="cpu"):
            step(model)
        report(is_back=all(a is b for a, b in zip(own, [model.head.weight, model.cache, model.order])))
    """
    assert run(project, code, kind, BACKEND=backend).report["is_back"]
    assert_real_model_hits(project, BACKEND=backend)


def test_the_command_builds_for_an_unchanged_script_with_meta_inputs(project):
    script = """
        from net import *
        with making("meta"):
            model = Net()
        step(magicache.compile(model, backend="aot_eager"), "meta")
    """
    project.write("warm_up.py", script)
    project.run("-m", "magicache", "run", "--without-weights", " CPU", "--", sys.executable, "warm_up.py")
    assert_real_model_hits(project)
    refused = project.run("-m", "magicache", "run", "--without-weights", "--", "python", "warm_up.py", check=False)
    assert refused.returncode == 2 and "expected a device" in refused.stderr


def test_weights_take_the_memory_of_the_largest_alone(project):
    code = """
        with making("meta"):
            model = magicache.compile(Net(width=4096, layers=64), backend="eager")  # 4 GiB
        with magicache.without_weights(model), torch.no_grad():
            model(torch.arange(3))
        report(peak_mib=int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
    """
    built = run(project, code).report
    assert built["stats"]["misses"] == 2 and built["peak_mib"] < 1500


def test_code_that_needs_the_values_is_an_error_that_names_it(project):
    code = """
        def branches(model, x):
            return x + 1 if model.head(x).sum() > 0 else x

        def counts_after_a_break(model, x):
            y = model.head(x)
            print(end="")
            return x[: y.argmax().item()]

        def branches_on_its_input(model, x):
            return model.head(x) if x.sum() > 0 else x

        def is_frozen(model, x):
            return model.head(x)

        with making("meta"):
            model, errors = Net(), []
        frozen = {"backend": "inductor", "options": {"freezing": True}}
        for function in (branches, counts_after_a_break, branches_on_its_input, is_frozen):
            compiled = magicache.compile(function, **frozen if function is is_frozen else {"backend": "eager"})
            try:
                with magicache.without_weights(), torch.no_grad():
                    compiled(model, torch.ones(16))
                errors.append("")
            except magicache.NeedsWeightsError as error:
                errors.append(str(error))
        for more, keywords in ((["cpu"], {}), ([], {"device": "gpu"})):
            try:
                magicache.without_weights(model, *more, **keywords).__enter__()
            except magicache.ConfigError as error:
                errors.append(str(error))
        report(errors=errors)
    """
    branches, counts, fine, frozen, by_position, device = run(project, code).report["errors"]
    assert "__main__.branches cannot be built without weights: at " in branches and "main.py:4, Python" in branches
    assert "main.py:9, Python reads values" in counts and not fine and "freezing" in frozen
    assert "device= by keyword" in by_position and "'gpu' will not do" in device


LIBRARIES = {
    "transformers": """
    from transformers import AutoConfig, AutoModelForCausalLM as Model, LlamaConfig
    sizes = dict(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
    new = lambda: Model.from_config(LlamaConfig(**sizes))
    empty = lambda: Model.from_config(AutoConfig.from_pretrained("saved"))
    ask = lambda model: model(torch.arange(8)[None], attention_mask=torch.ones(1, 8, dtype=int)).logits
    """,
    "diffusers": """
    from diffusers import DiTTransformer2DModel as Model
    new = lambda: Model(2, 8, num_layers=1, sample_size=4, norm_num_groups=1, num_embeds_ada_norm=4)
    def empty():
        model = Model.from_config(Model.load_config("saved"))
        model.register_to_config(_name_or_path="saved")
        return model
    ask = lambda model: model(torch.ones(1, 4, 4, 4), torch.tensor([1]), torch.tensor([1])).sample
    """,
}
FROM_A_CONFIG = """
    import sys, torch, magicache
    from tests.support.inside import report

    torch.set_grad_enabled(False)
    if sys.argv[1] == "build":
        new().save_pretrained("saved")
        with torch.device("meta"):
            model = magicache.compile(empty().eval(), backend="aot_eager")
        with magicache.without_weights(model, device="cpu"):
            ask(model)
        report()
    else:
        model = magicache.compile(Model.from_pretrained("saved"), backend="aot_eager")
        report(same=torch.allclose(ask(model), ask(Model.from_pretrained("saved")), atol=1e-5))
"""


@pytest.mark.zoo
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_build_from_a_config_serves_the_pretrained_model(project, library):
    project.write("main.py", LIBRARIES[library] + FROM_A_CONFIG)
    assert project.run("main.py", "build").report["traced"]
    served = project.run("main.py", "serve", MAGICACHE_ON_MISS="strict").report
    assert served["same"] and not served["traced"]
