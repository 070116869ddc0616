"""Record traffic, edit the model, build from the records, and serve the same traffic with no trace allowed."""

import json
import signal
import textwrap

import pytest

EMBEDDER = """
    import os, random, torch, magicache
    from torch import nn

    class Embedder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.drop = nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)
            self.seen = []

        def forward(self, batch, *, pooling="mean", request=None, scale=1.0):
            hidden = self.table(batch["ids"]) * batch["mask"][..., None]
            pooled = hidden.sum(1) if pooling == "mean" else hidden.amax(1)
            return self.drop(self.norm(pooled)) * scale + 1

    def make():
        with torch.device(os.environ.get("DEVICE", "cpu")):
            plain = Embedder().eval()
        return plain, torch.compile(plain, backend="aot_eager")

    if __name__ == "__main__":
        (lambda: make())()
"""
TRAFFIC = """
    import os, random, signal, torch, magicache
    from tests.support.inside import report
    magicache.install()
    import model

    plain, compiled = model.make()
    chance = random.Random(0)
    def ask(rows, length, **keywords):
        ids = torch.randint(50, (rows, length))
        batch = {"ids": ids, "mask": torch.ones_like(ids).bool()}
        got = compiled(batch, request=f"hunter{chance.random()}", **keywords)
        assert plain.training or torch.allclose(got, plain(batch, **keywords), atol=1e-2)

    with torch.inference_mode():
        for _ in range(30):
            ask(chance.randint(1, 5), chance.randint(6, 20))
    with torch.no_grad(), torch.autocast("cpu"):
        for _ in range(3):
            ask(2, 7, pooling="max")
    plain.train()
    ask(4, 9, scale=0.5)
    report()
    if os.environ.get("KILLED"):
        os.kill(os.getpid(), signal.SIGKILL)
"""
BUILD = """
    import copy, random, torch, magicache
    from tests.support.inside import report
    magicache.install()
    import model

    plain, compiled = model.make()
    def state():
        tensors = [] if plain.table.weight.is_meta else [each.tolist() for each in plain.state_dict().values()]
        modes = [each.training for each in plain.modules()]
        return tensors, modes, torch.get_rng_state().tolist(), random.getstate(), plain.table.weight.device

    before = state()
    done = magicache.warm_up(compiled)
    assert state() == before
    report(built=done.built, failures=done.failures)
"""


def cli(project, *arguments, check=True, **settings):
    return project.run("-m", "magicache", *arguments, check=check, **settings)


def calls(project, *arguments, **settings):
    return json.loads(cli(project, "calls", "--json", *arguments, **settings).stdout)


def write(project, edit="+ 1"):
    project.write("model.py", EMBEDDER.replace("+ 1", edit))
    project.write("traffic.py", TRAFFIC)
    project.write("build.py", BUILD)


def assert_all_is_built(project, **settings):
    served = project.run("traffic.py", MAGICACHE_ON_MISS="strict", **settings).report
    assert (served["traced"], served["stats"]["misses"], served["stats"]["errors"]) == (0, 0, 0)


def test_an_edited_model_is_built_from_its_calls_without_weights(project):
    write(project)
    first = project.run("traffic.py").report
    recorded = calls(project)
    assert sum(each["calls"] for each in recorded) == 34
    assert recorded[0]["arguments"] == (
        "({'ids': int64[2, 7], 'mask': bool[2, 7]}, request=<text>, pooling='max'), no grad, autocast to bfloat16"
    )
    assert not any(b"hunter" in path.read_bytes() for path in project.cache.rglob("*") if path.is_file())

    write(project, edit="+ 2")
    assert "CacheMissError" in project.run("traffic.py", MAGICACHE_ON_MISS="strict", check=False).stderr
    built = project.run("build.py", DEVICE="meta").report
    assert (built["built"], built["failures"]) == (len(recorded), [])
    assert built["stats"]["misses"] == 4 < first["stats"]["misses"]  # one row and several, autocast, and training
    assert sum(each["calls"] for each in calls(project)) == 34 + 1  # the refused call counts, and the build's do not
    assert_all_is_built(project)

    loaded = project.run("build.py", MAGICACHE_ON_MISS="strict").report  # with weights, which it must leave alone
    assert (loaded["traced"], loaded["failures"]) == (0, [])


@pytest.mark.slow
def test_calls_that_ran_uncompiled_on_a_read_only_server_reach_a_build_through_the_remote(project):
    write(project)
    remote = {"MAGICACHE_REMOTE": project.folder / "remote", "MAGICACHE_TRUST": 1}
    server = remote | {"MAGICACHE_MODE": "readonly", "MAGICACHE_DIR": project.folder / "image"}
    project.run("traffic.py", MAGICACHE_ON_MISS="eager", **server)
    assert not list((project.folder / "remote").rglob("variants/*"))
    served = project.run("traffic.py", MAGICACHE_ON_MISS="eager", MAGICACHE_REMOTE_MODE="readwrite", **server).report
    assert served["stats"]["uncompiled_calls"] == 34
    assert not (project.folder / "image").exists()

    assert "built 2" in cli(project, "run", "--warm-up", "--", project.python, "model.py", **remote).stderr
    assert_all_is_built(project, **server)


@pytest.mark.slow
def test_calls_of_a_killed_server_travel_in_a_bundle_and_count_once(project):
    write(project)
    killed = project.run("traffic.py", MAGICACHE_ON_MISS="eager", KILLED=1, check=False)
    assert killed.returncode == -signal.SIGKILL
    recorded = calls(project)
    assert recorded
    other = {"MAGICACHE_DIR": project.folder / "other"}
    cli(project, "export", "calls.bundle")
    for _ in range(2):
        cli(project, "import", "calls.bundle", **other)
    assert calls(project, **other) == recorded
    cli(project, "calls", "--forget", "Emb*", **other)
    assert calls(project, **other) == []


KINDS = """
    import collections, dataclasses, enum, os, sys, threading, numpy, torch, magicache
    from torch import nn
    from tests.support.inside import report

    class Task(enum.Enum):
        ADD = 1

    @dataclasses.dataclass(slots=True)
    class Cache:
        keys: list
        length: torch.Tensor

    compiled = magicache.compile(backend="eager")

    @compiled
    class Block(nn.Linear):
        steps = 0

        def forward(self, x):
            self.is_later = hasattr(self, "is_later")
            return super().forward(x) * (1 + self.is_later) * FACTOR

    @compiled
    def decode(model, cache, pair, task, dtype, lock):
        cache.length.add_(1)
        model.weight.data.mul_(2)
        return (cache.keys[0] + cache.keys[1]).to(dtype), pair.inputs + pair.targets + task.value * FACTOR

    @compiled
    def from_numpy(array, rows):
        return torch.from_numpy(array)[rows] * FACTOR

    @compiled
    def by_name(x, name):
        return x * len(name) * FACTOR

    @compiled
    def by_key(table):
        return sum(table.values()) * FACTOR

    FACTOR = int(os.environ["FACTOR"])
    Pair = collections.namedtuple("Pair", "inputs targets")
    blocks, head = nn.Sequential(Block(2, 3), Block(3, 4)), nn.Bilinear(2, 2, 2)
    if "build" in sys.argv:
        before = head.weight.clone()
        done = magicache.warm_up()
        assert torch.equal(head.weight, before) and not hasattr(blocks[0], "is_later")
        report(failures=done.failures)
        sys.exit()
    tokens, keys = torch.ones(2, 5), torch.ones(3)
    torch._dynamo.mark_static_address(keys)
    for _ in range(2):
        blocks(torch.ones(2))
        pair = Pair(tokens[:, :-1], tokens[:, 1:])
        decode(head, Cache([keys, keys], torch.tensor(0)), pair, Task.ADD, torch.half, threading.Lock())
        from_numpy(numpy.ones((4, 2)), slice(1, 3))
    if "all" in sys.argv:
        by_name(tokens, os.environ["TEXT"])
        by_key({os.environ["TEXT"]: tokens})
    report()
"""


def test_each_kind_of_argument_is_rebuilt_or_named(project):
    project.write("main.py", KINDS)
    project.run("main.py", "all", FACTOR=1, TEXT="swordfish")
    assert not any(b"swordfish" in path.read_bytes() for path in project.cache.rglob("*") if path.is_file())
    failures = project.run("main.py", "build", FACTOR=2).report["failures"]
    assert sorted(failures) == [
        "by_key({<text>: float32[2, 5]}): a key in its arguments is not recorded, as no source file spells it out",
        "by_name(float32[2, 5], <text>): its code depends on an argument that is not recorded (text)",
    ]
    assert project.run("main.py", FACTOR=2, MAGICACHE_ON_MISS="strict").report["traced"] == 0


GENERATE = """
    import functools, sys, torch, transformers as hf
    from tests.support.inside import report

    class Decoder(hf.LlamaForCausalLM):
        @functools.wraps(hf.LlamaForCausalLM.forward)
        def forward(self, *arguments, **keywords):
            output = super().forward(*arguments, **keywords)
            output.logits = output.logits * 2
            return output

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=64)
    torch.manual_seed(0)
    model = Decoder(hf.LlamaConfig(**sizes, pad_token_id=0)).eval()
    if WHOLE:  # the prefill too
        model.forward = torch.compile(model.forward, backend="aot_eager")
    config = hf.CompileConfig(backend="aot_eager", mode="default")
    config._compile_all_devices = not WHOLE  # so that `generate` compiles each step by itself, as it does on a GPU

    answers = []
    for rows, length in [(1, 9), (1, 5), (2, 7), (1, 12), (3, 4), (2, 11)] if "serve" in sys.argv else ():
        prompt = torch.randint(3, 64, (rows, length))
        settings = dict(max_new_tokens=4, min_new_tokens=4, cache_implementation="static", max_cache_len=32)
        mask = torch.ones_like(prompt)
        answers.append(model.generate(prompt, attention_mask=mask, compile_config=config, **settings).tolist())
    report(answers=answers)
"""


@pytest.mark.zoo
@pytest.mark.parametrize("is_whole", [False, True])
def test_generate_with_a_static_cache_is_built_from_its_calls(project, is_whole):
    def run(*arguments, flags=(), **settings):
        return cli(project, "run", *flags, "--", project.python, "main.py", *arguments, **settings)

    source = f"WHOLE = {is_whole}\n{textwrap.dedent(GENERATE)}"
    project.write("main.py", source)
    first = run("serve").report
    project.write("main.py", source.replace("* 2", "* 3"))
    built = run(flags=["--warm-up"])
    assert "0 hits" in built.stderr
    served = run("serve", MAGICACHE_ON_MISS="strict").report
    assert first["traced"] and not served["traced"] and served["stats"]["hits"]
    assert served["answers"] == first["answers"]


@pytest.mark.slow
def test_a_pipeline_stands_for_its_models_and_a_lazy_one_is_refused(project):
    script = """
        import sys, types, pytest, torch, magicache
        from tests.support.inside import report

        linear = torch.nn.Sequential(torch.nn.Linear(2, 2))
        pipeline = types.SimpleNamespace(encoder=magicache.compile(linear, backend="eager"))
        if "serve" in sys.argv:
            pipeline.encoder(torch.ones(3, 2))
        built = magicache.warm_up(pipeline).built
        pipeline.head = torch.nn.LazyLinear(2)
        with pytest.raises(magicache.ConfigError, match="LazyLinear"):
            magicache.warm_up(pipeline)
        report(built=built)
    """
    project.write("main.py", script)
    assert project.run("main.py", "serve").report["built"] == 1
    warm = project.run("main.py").report
    assert (warm["built"], warm["traced"], warm["stats"]["hits"]) == (1, 0, 1)
