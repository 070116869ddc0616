import pytest
import torch
import torch._dynamo
import torch._inductor.config

from magicache.keys import compiler_config, patches


def factors(**options):
    return compiler_config.variables() | compiler_config.fingerprints(compiler_config.overrides(options))[0]


def test_the_fingerprint_is_the_same_before_and_after_the_compiler_is_imported_and_used(project):
    project.write(
        "main.py",
        """
        import torch
        from magicache.keys import compiler_config, process_state
        from tests.support.inside import compiler_modules, report

        def factors():
            return compiler_config.variables() | compiler_config.overrides({}) | process_state.key_factors()

        before, early = factors(), compiler_modules()
        torch.compile(lambda x: x @ x)(torch.ones(2, 2, requires_grad=True)).sum().backward()
        report(before=before, after=factors(), early=early)
        """,
    )
    report = project.run("main.py", TORCHINDUCTOR_COORDINATE_DESCENT_TUNING=1).report
    assert report["early"] == []
    assert report["before"] == report["after"]


def test_a_setting_counts_while_it_differs_from_its_default():
    before = factors()
    with torch._inductor.config.patch({"cpp.simdlen": 256, "compile_threads": 7}):
        assert factors().items() - before.items() == {("torch._inductor.config.cpp.simdlen", "256")}
    assert factors() == before


@pytest.mark.parametrize("value", [True, False])
def test_compile_time_collectives_are_seen_in_settings_options_and_variables(monkeypatch, value):
    with torch._dynamo.config.patch(enable_compiler_collectives=value):
        assert bool(compiler_config.collective_switch(factors())) is value
    assert bool(compiler_config.collective_switch(factors(distributed_max_autotune_gemm=value))) is value
    monkeypatch.setenv("TORCH_COMPILER_COLLECTIVES", str(int(value)))
    assert bool(compiler_config.collective_switch(factors())) is value


def test_names_are_matched_whole(monkeypatch):
    before = factors()
    monkeypatch.setenv("TRITON_SERVICE_HOST", "set-by-kubernetes")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/elsewhere")
    assert factors() == before
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    with torch._inductor.config.patch(coordinate_descent_check_all_directions=True, is_predispatch=True):
        added = {name.rpartition(".")[2] for name in factors().keys() - before.keys()}
    assert added == {"$TRITON_F32_DEFAULT", "coordinate_descent_check_all_directions", "is_predispatch"}


def test_importing_inductor_does_not_change_a_composite_op(project):
    project.write(
        "main.py",
        """
        import torch
        from magicache.fingerprint.depths import definition

        library = torch.library.Library("app", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        before = definition(torch.ops.app.twice).digest
        import torch._inductor.lowering
        assert definition(torch.ops.app.twice).digest == before
        """,
    )
    project.finish(project.start("main.py"))


def test_the_rules_that_torchs_first_vmap_registers_are_no_change_to_torch():
    torch.vmap(torch.sin)(torch.ones(2))
    assert any(entry.startswith("aten/") and entry.endswith("/FuncTorchBatched") for entry in torch.library._impls)
    assert [name for name in patches.added_rules(None) if name.endswith("FuncTorchBatched")] == []


def test_torchs_own_rules_and_ops_are_not_taken_for_the_programs(project):
    project.write(
        "main.py",
        """
        import torch, torch._inductor.compile_fx, torch.distributed.fsdp, torch.nn.attention.flex_attention
        from torch._inductor.fx_passes import post_grad
        from magicache.keys import compiler_config, patches
        from magicache.state import operators

        post_grad.lazy_init()
        assert patches.added_rules(None) == compiler_config.overrides({}) == {}
        names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
        torchs = [name for name in names if not operators.is_custom_namespace(name.partition("::")[0])]
        assert len(torchs) > 1000 and not any(operators.is_custom(operators.find(name)) for name in torchs)
        """,
    )
    project.finish(project.start("main.py"))
