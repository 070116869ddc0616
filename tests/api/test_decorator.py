"""What `compile` does with its arguments, before anything is compiled."""

import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import magicache


def double(x):
    return x * 2


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"backend": "inductr"}, "backend"),
        ({"backend": 3}, "backend"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"mode": "max-autotune", "options": {}}, "mode or options"),
        ({"options": ["a"]}, "options"),
        ({"options": {"max_autotun": True}}, "did you mean 'max_autotune'"),
        ({"dynamic": "yes"}, "dynamic"),
        ({"fullgraph": 1}, "fullgraph"),
        ({"disable": "no"}, "disable"),
        ({"aot": "1"}, "aot"),
        ({"extra_key": 3}, "extra_key"),
        ({"model_tag": b"x"}, "model_tag"),
        ({"enable_if": False}, "enable_if"),
        ({"method_name": "decode"}, "method_name"),
        ({"dynamic_arg_dims": ["x"]}, "dynamic_arg_dims"),
        ({"dynamic_arg_dims": {"x": "0"}}, r"dynamic_arg_dims\['x'\]"),
        ({"dynamic_arg_dims": {"y": 0}}, "names 'y', but the arguments are: x"),
    ],
)
def test_a_wrong_argument_is_named(keywords, named):
    with pytest.raises(magicache.ConfigError, match=named):
        magicache.compile(double, **keywords)


@pytest.mark.parametrize(
    ("dims", "named"),
    [({"x": 2}, r"has dim 2, but its shape is \[3\]"), ({"x.ids": 0}, "has no 'ids'"), ({"n": 0}, "type is int")],
)
def test_dims_that_the_call_does_not_have_are_named(dims, named):
    scale = magicache.compile(lambda x, n: x * n, backend="eager", dynamic_arg_dims=dims)
    with pytest.raises(magicache.ConfigError, match=named):
        scale(torch.ones(3), 2)


def test_an_option_of_the_wrong_type_is_named():
    with pytest.raises(magicache.ConfigError, match="max_autotune"):
        magicache.compile(lambda x: x + 1, options={"max_autotune": "yes"})(torch.ones(1))


@pytest.mark.parametrize(
    ("target", "keywords", "named"),
    [(3, {}, "the target"), (nn.Module(), {}, "no method 'forward'"), (nn.Linear, {"method_name": "run"}, "'run'")],
)
def test_a_target_with_nothing_to_compile_is_refused(target, keywords, named):
    with pytest.raises(magicache.ConfigError, match=named):
        magicache.compile(target, **keywords)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("MAGICACHE_MODE", "sometimes")
    with pytest.raises(magicache.ConfigError, match="MAGICACHE_MODE"):
        magicache.compile(double)


def test_enable_if_is_asked_once_and_false_leaves_the_target_untouched():
    answers = [True, False]
    model = nn.Linear(2, 2)
    assert magicache.compile(model, enable_if=answers.pop) is model
    assert "forward" not in vars(model)
    assert answers == [True]


def test_disable_and_eager_mode_leave_the_target_untouched(monkeypatch):
    assert magicache.compile(disable=True)(double) is double
    monkeypatch.setenv("MAGICACHE_MODE", "eager")
    assert magicache.magi_compile(double) is double


def test_names_and_signatures_stay_for_libraries_that_inspect_them():
    model = nn.Linear(2, 2)
    signature = inspect.signature(model.forward)
    assert inspect.signature(magicache.compile(model).forward) == signature
    assert inspect.signature(magicache.compile(double)) == inspect.signature(double)
    assert magicache.compile(double).__name__ == "double"


def test_a_pickled_model_takes_the_settings_of_the_process_that_loads_it(monkeypatch):
    model = magicache.compile(nn.Linear(2, 2))
    data = pickle.dumps(model)
    monkeypatch.setenv("MAGICACHE_MODE", "eager")
    loaded = pickle.loads(data)
    assert loaded.forward.__func__ is nn.Linear.forward
    assert loaded.forward.__self__ is loaded


def test_tracers_see_the_plain_model():
    model, x = magicache.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU())), torch.randn(1, 2)
    before = magicache.stats()
    for traced in (torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(nn.Sequential(model))):
        assert torch.equal(traced(x), nn.Sequential.forward(model, x))
    with torch.compiler.set_stance("force_eager"):
        model(x)
    assert magicache.stats() == before


def test_importing_the_package_imports_no_torch():
    code = "import sys, magicache; magicache.stats(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
