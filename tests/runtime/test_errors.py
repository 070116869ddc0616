"""Which failures reach the user, and which only cost time."""

import logging
from unittest import mock

import pytest
import torch
import torch._dynamo

import magicache
from magicache.errors import is_fatal

PLACES = ["runtime.graphs.artifact_of", "capture.trace.record.frame_blob", "runtime.call.load_frame"]
FATAL = [AssertionError("broken"), torch.OutOfMemoryError("CUDA out of memory"), MemoryError()]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(**keywords):
    return magicache.compile(lambda x: x.sin() + 1, **{"backend": "aot_eager", "aot": True, **keywords})


def warnings(caplog):
    return [text for name, level, text in caplog.record_tuples if name == "magicache" and level == logging.WARNING]


def causes(error):
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__


def wrapped(error):
    outer = RuntimeError("while compiling")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize("error", [*FATAL, *map(wrapped, FATAL)], ids=repr)
@pytest.mark.parametrize("place", PLACES)
def test_a_fatal_error_while_saving_or_loading_propagates(place, error):
    if place.endswith("load_frame"):
        compiled()(torch.ones(2))
        torch.compiler.reset()
    with mock.patch(f"magicache.{place}", side_effect=error), pytest.raises(Exception) as raised:
        compiled()(torch.ones(2))
    assert error in causes(raised.value)


@pytest.mark.parametrize("error", FATAL, ids=repr)
@pytest.mark.parametrize("suppress", [False, True])
def test_a_fatal_error_of_a_pass_propagates_even_if_dynamo_suppresses_errors(error, suppress):
    def failing(joint, inputs):
        raise type(error)(*error.args)

    with (
        torch._dynamo.config.patch(suppress_errors=suppress),
        torch._functorch.config.patch(joint_custom_pass=failing),
        pytest.raises(Exception) as raised,
    ):
        compiled()(torch.ones(2, requires_grad=True))
    assert any(type(cause) is type(error) for cause in causes(raised.value))


@pytest.mark.parametrize("place", PLACES)
def test_any_other_failure_to_save_or_load_costs_only_time(place, caplog):
    if place.endswith("load_frame"):
        compiled()(torch.ones(2))
        torch.compiler.reset()
    with mock.patch(f"magicache.{place}", side_effect=KeyError(place)):
        assert torch.equal(compiled()(torch.ones(2)), torch.ones(2).sin() + 1)
    assert [place in line for line in warnings(caplog)] == [True]


def test_errors_of_user_code_propagate_from_a_hit_and_it_runs_once():
    calls = []

    @torch.compiler.disable
    def checked(x):
        calls.append(1)
        assert x.sum() > 0, "negative"

    def make():
        return magicache.compile(lambda x: checked(x * 2), backend="aot_eager", aot=True)

    make()(torch.ones(2))
    torch.compiler.reset()
    hits = magicache.stats()["hits"]
    with pytest.raises(AssertionError, match="negative"):
        make()(-torch.ones(2))
    assert magicache.stats()["hits"] > hits
    assert len(calls) == 2


def test_fullgraph_refuses_a_graph_break():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        magicache.compile(lambda x: (print(), x + 1), backend="eager", fullgraph=True, aot=True)(torch.ones(1))


def test_a_backend_that_cannot_be_stored_runs_and_says_so_once(caplog):
    graphs = []

    def backend(module, inputs):
        graphs.append(len(inputs))
        return module.forward

    function = compiled(backend=backend, model_tag="custom")
    for size in (2, 3):
        assert torch.equal(function(torch.ones(size)), torch.ones(size).sin() + 1)
    assert len(graphs) == 2
    assert ["compiles nothing with AOTAutograd" in line for line in warnings(caplog)] == [True]


def test_a_fault_met_while_handling_an_assertion_is_still_a_fault():
    try:
        try:
            raise AssertionError
        except AssertionError:
            raise OSError  # noqa: B904
    except OSError as error:
        assert not is_fatal(error)


def test_after_each_reset_the_variant_is_loaded_anew():
    """Python may still hold what torch has dropped."""
    function, before = compiled(), magicache.stats()["hits"]
    for _ in range(3):
        torch.compiler.reset()
        function(torch.ones(2))
    assert magicache.stats()["hits"] == before + 2
