"""A program that torch.compile can compile gives the same result through the cache, whatever earlier processes saw."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import magicache
from magicache.capture.trace.shapes import guard_against_overflow as guard

PRIME, MULTIPLIER = 1000003, 6364136223846793005
HEADS = nn.ModuleDict({"8": nn.Linear(8, 2), "16": nn.Linear(16, 2)})


def start(function, calls, compile_=magicache.compile, **keywords):
    """Play a new process that makes these calls. Return their results, and how many graphs it traced."""
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    compiled = compile_(function, **{"backend": "aot_eager", **keywords})
    results = [compiled(*arguments).tolist() for arguments in calls]
    return results, counters["stats"]["unique_graphs"] - before


@pytest.fixture(autouse=True, params=["1", "0"], ids=["aot", "jit"])
def mode(request, monkeypatch, own_settings):
    monkeypatch.setenv("MAGI_COMPILE_AOT", request.param)
    monkeypatch.setattr("magicache.errors._warned", {})
    return request.param


def head_for_resolution(x):
    return HEADS[str(x.shape[-1])](x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_sizes_of_an_earlier_process_break_no_graph(fullgraph):
    start(head_for_resolution, [[torch.ones(2, 8)]], fullgraph=fullgraph)
    calls = [[torch.ones(2, 16)]]
    assert start(head_for_resolution, calls, fullgraph=fullgraph) == start(head_for_resolution, calls, torch.compile)


def with_a_break(x):
    y = x + 1
    print(end="")
    return y * 2


def test_sizes_are_still_recalled_for_a_frame_that_always_breaks(mode):
    for size in (2, 3):
        start(with_a_break, [[torch.ones(size)]])
    before = magicache.stats()["graph_misses"]
    results, graphs = start(with_a_break, [[torch.ones(5)]])
    assert results == [[4.0] * 5] and magicache.stats()["graph_misses"] == before
    assert graphs == (0 if mode == "1" else 2)


def static_products_only(graph, inputs):
    is_dynamic = any(isinstance(value, torch.SymInt) for value in inputs)
    assert not (is_dynamic and "mul" in graph.code), "no kernel for a dynamic product"
    return graph


@pytest.mark.parametrize("function", [lambda x: (x + 1) * 2, with_a_break], ids=["at once", "after a break"])
def test_a_backend_for_static_sizes_gets_them(function):
    backend = aot_autograd(fw_compiler=static_products_only)
    for size in (2, 3, 4):
        assert start(function, [[torch.ones(size)]], backend=backend)[0] == [[4.0] * size]


def bucket(ids, seed):
    return ids + seed * MULTIPLIER % PRIME


def bucket_by_size(ids):
    return ids[:2] + ids.shape[0] * MULTIPLIER % PRIME


def dynamic_integers(function, calls):
    """Play a new process, and return the integers that were inputs of the graphs that it ran or traced."""
    with mock.patch("magicache.runtime.backend.shapes.guard_against_overflow", wraps=guard) as seen:
        before = magicache.stats()["hits"]
        start(function, calls)
    assert magicache.stats()["hits"] == before and seen.called
    last_graph = seen.call_args.args[0].graph
    return [node for node in last_graph.nodes if isinstance(node.meta.get("example_value"), torch.SymInt)]


def shifted(x, step):
    return x + step


def test_an_integer_of_an_earlier_process_stays_static():
    start(shifted, [[torch.ones(2), 41]])
    assert dynamic_integers(shifted, [[torch.ones(2), 42]]) == []


@pytest.mark.parametrize("earlier", [[41, 42], [0, 1]], ids=["overflowed", "did not overflow"])
def test_a_variant_with_a_dynamic_seed_does_not_serve_one_that_overflows(earlier):
    start(bucket, [[torch.arange(2), seed] for seed in earlier])
    assert dynamic_integers(bucket, [[torch.arange(2), 43]]) == []


def test_a_size_whose_hash_would_overflow_stays_static():
    start(bucket_by_size, [[torch.arange(3)]])
    assert dynamic_integers(bucket_by_size, [[torch.arange(4)]]) == []


def test_after_a_hit_an_integer_that_changes_becomes_dynamic_as_in_torch():
    start(shifted, [[torch.ones(2), 5]])
    before = magicache.stats()["graph_misses"]
    start(shifted, [[torch.ones(2), step] for step in (5, 6, 7, 8)])
    assert magicache.stats()["graph_misses"] == before + 1


def sample(x, temperature):
    return (x / temperature).softmax(-1)


def test_a_loaded_graph_leaves_a_float_dynamic(mode):
    calls = [[torch.arange(4.0), 0.5 + 0.125 * step] for step in range(12)]
    torchs, cold, warm = (
        start(sample, calls, tool, fullgraph=True) for tool in (torch.compile, *[magicache.compile] * 2)
    )
    assert cold == torchs
    assert warm == (torchs[0], 0 if mode == "1" else torchs[1])


def test_a_backward_that_does_not_compile_fails_only_when_it_is_called(caplog):
    tried = []

    def for_inference(graph, inputs):
        if "threshold_backward" in graph.code:
            tried.append(1)
            raise NotImplementedError("no kernel")
        return graph

    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    backend = aot_autograd(fw_compiler=for_inference)
    assert start(lambda x: model(x), [[x]], backend=backend)[0] == [model(x).tolist()]
    assert "its backward does not compile (NotImplementedError)" in caplog.text
    with pytest.raises(Exception, match="no kernel"):
        magicache.compile(lambda x: model(x) * 2, backend=backend)(x).sum().backward()


def test_when_one_of_our_hooks_fails_torch_compiles_the_frame(caplog):
    with mock.patch("magicache.capture.trace.reads.TraceReads.copy", side_effect=AttributeError("ours")):
        assert start(lambda x: x + 1, [[torch.ones(1)]]) == ([[2.0]], 1)
    assert "magicache failed with" in caplog.text and "lacks" not in caplog.text


def test_an_error_of_the_program_is_the_one_that_torch_raises():
    errors = []
    for tool in (torch.compile, magicache.compile):
        with pytest.raises(RuntimeError) as raised:
            start(lambda x: x @ x, [[torch.ones(2, 3)]], tool)
        errors.append(raised.type)
    assert errors[0] is errors[1]
