"""On a torch that lacks a private name, magicache warns once and is torch.compile."""

import pytest

PROGRAM = """
    import pickle, pkgutil, sys, torch, torch._dynamo
    from torch import nn

    owner, _, name = sys.argv[1].rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)
    import magicache
    from tests.support.inside import report, traced

    @magicache.compile(backend="eager", dynamic_arg_dims={"x": 0})
    def scale(x):
        return x * 2

    model = nn.Linear(2, 2)
    x, counts = torch.ones(3, 2), [traced()]
    want = model(x)
    assert magicache.compile(model, backend="aot_eager") is model
    for function, result in ((scale, x * 2), (model, want), (pickle.loads(pickle.dumps(model)), want)):
        assert torch.equal(function(x), result)
        counts.append(traced())
    assert counts[0] < counts[1] < counts[2]
    magicache.install()
    assert torch.equal(torch.compile(lambda x: x + 1, backend="eager")(x), x + 1) and traced() > counts[-1]
"""
AT_IMPORT = "torch._C._functionalization.apply_view_meta_sequence"
AT_A_COMPILE = "torch._functorch._aot_autograd.aot_autograd_result.deserialize_bundled_cache_entry"
PATCHED = "torch._dynamo.variables.functions.invoke_and_store_as_constant"


@pytest.mark.parametrize("name", [AT_IMPORT, AT_A_COMPILE, PATCHED])
def test_it_warns_once_and_torch_compiles(project, name):
    project.write("main.py", PROGRAM)
    (warning,) = (line for line in project.run("main.py", name).stderr.splitlines() if "magicache:" in line)
    assert name.rpartition(".")[2] in warning and "without the cache" in warning


def test_it_is_an_error_where_compiling_is_forbidden(project):
    project.write("main.py", PROGRAM)
    assert "CacheMissError" in project.run("main.py", AT_IMPORT, MAGICACHE_ON_MISS="error", check=False).stderr
