"""A process on a new machine, with other weights, does on the GPU just what torch.compile does."""

import pytest
import torch

from tests.cuda import outside
from tests.cuda.outside import BARE, IS_DOUBLE, WARM, assert_hit, assert_like, cli, cubins, needs_double, run, start
from tests.cuda.programs import GROUPS, PROGRAMS

pytestmark = outside.needs_cuda
DIRECT, NEED_TRITON, GRAPHS = (GROUPS[name] for name in ("direct", "needs Triton", "CUDA graphs"))
EVERY = DIRECT + NEED_TRITON + GRAPHS
SECOND_GPU = ["backward_on_the_second_gpu", "late_backward_on_the_second_gpu"]
OTHER_GPU = {"CUDA_DOUBLE_NAME": "NVIDIA A100", "CUDA_DOUBLE_CAPABILITY": "8.0", "CUDA_DOUBLE_PROCESSORS": 108}
OTHER_CPU = {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": 2}


@pytest.fixture(scope="module")
def project(new_project):
    return new_project()


@pytest.fixture(scope="module")
def first(project):
    """The outcomes under torch.compile, and under magicache with an empty store."""
    plain, cold, alone = {}, {}, {"MAGICACHE_MODE": "refresh"}  # like torch's process, it takes no tuning from another
    for names in (DIRECT + NEED_TRITON, GRAPHS):
        waits = start(project, "torch", names, RUN=2), start(project, "magicache", names, **alone)
        plain |= waits[0]()
        cold |= waits[1]()
    return plain, cold


@pytest.fixture(scope="module")
def plain(first):
    return first[0]


@pytest.fixture(scope="module")
def warm(project, first):
    waits = [start(project, "magicache", names, **WARM, **BARE) for names in (DIRECT, GRAPHS)]
    waits.append(start(project, "magicache", NEED_TRITON, **WARM))
    return {name: outcome for wait in waits for name, outcome in wait().items()}


@pytest.mark.parametrize("name", EVERY)
def test_a_warm_process_launches_what_torch_compile_launches(first, warm, name):
    plain, cold = first
    outside.assert_stored(cold[name])
    assert_like(warm[name], plain[name])
    if IS_DOUBLE:
        assert cubins(plain[name].steps[-1]) or name == "cpu_model"
        assert_like(cold[name], plain[name])


@pytest.mark.parametrize("name", DIRECT + GRAPHS)
def test_a_direct_hit_imports_no_compiler_and_writes_to_no_cache_folder(warm, name):
    assert_hit(warm[name])
    assert set(warm[name].report["imported"]) <= set(PROGRAMS[name].imports)
    assert warm[name].report["files"] == []


@pytest.mark.parametrize("name", GRAPHS)
def test_a_hit_replays_its_cuda_graphs_from_a_pool_no_larger_than_torchs(plain, warm, name):
    assert 0 < warm[name].report["held_memory"] <= plain[name].report["held_memory"]  # which has tuned in it
    assert not IS_DOUBLE or any(line.startswith("graph\treplay") for line in warm[name].steps[-1])


def test_a_miss_in_the_middle_of_a_step_goes_on_with_the_cuda_graphs_of_the_hit(project):
    name = "recorded_before_a_miss"
    waits = start(project, "torch", [name], TAIL="cos"), start(project, "magicache", [name])
    plain, _ = (wait()[name] for wait in waits)
    mixed = run(project, name, TAIL="cos")
    assert (mixed.report["stats"]["hits"], mixed.report["stats"]["misses"]) == (1, 1), mixed.log
    assert_like(mixed, plain)
    assert 0 < mixed.report["held_memory"] <= plain.report["held_memory"]


def test_a_server_on_a_gpu_gets_tuned_kernels_from_the_background(project):
    project.write(
        "server.py",
        """
        import time, torch, magicache
        from benchmarks.models import Decoder
        from magicache.runtime.background import process
        from tests.support.inside import report

        @magicache.compile(mode="reduce-overhead", fullgraph=True)
        def next_token(model, token, position):
            return model(token, position)[:, -1].softmax(-1)

        process.NICENESS = 0  # other tests keep every core busy
        torch.set_float32_matmul_precision("high")
        deadline = time.monotonic() + 300
        model, token = Decoder(1).cuda(), torch.ones(1, 1, dtype=int, device="cuda")
        with torch.inference_mode(), torch.autocast("cuda"):
            while not (magicache.stats()["hits"] or magicache.stats()["errors"]) and time.monotonic() < deadline:
                next_token(model, token, token[0])
                time.sleep(0.1)
        report()
        """,
    )
    served = project.run("server.py", MAGICACHE_ON_MISS="background", MAGICACHE_DIR=project.folder / "served")
    assert served.report["stats"]["hits"] == 1 and served.report["imported"] == [], served.stderr
    assert "magicache: warning" not in served.stderr
    again = project.run("server.py", MAGICACHE_DIR=project.folder / "served").report  # which would tune, if need be
    assert again["stats"]["graph_misses"] == 0 and again["imported"] == []


def test_a_build_without_weights_serves_the_model_on_the_gpu(project):
    project.write(
        "decode.py",
        """
        import contextlib, sys, torch, magicache
        from benchmarks.models import Decoder
        from tests.support.inside import report

        with torch.device(sys.argv[1]):
            model = magicache.compile(Decoder(1), extra_key="without weights")
        token = torch.ones(1, 1, dtype=int, device="cuda")
        with magicache.without_weights() if sys.argv[1] == "meta" else contextlib.nullcontext(), torch.no_grad():
            model(token, token[0])
        report()
        """,
    )
    project.run("decode.py", "meta")
    real = project.run("decode.py", "cuda", MAGICACHE_LOG="info")
    assert (real.report["stats"]["hits"], real.report["imported"]) == (1, []), real.stderr


def test_another_length_of_the_kv_cache_is_named_with_its_cure(project, first):
    refused = start(project, "magicache", ["decoding"], KV_LENGTH=128, MAGICACHE_ON_MISS="strict")(check=False)
    assert "64 → 128; torch never makes this size dynamic" in refused.stderr
    advice = cli(project, "explain", "decoding")["advice"]
    assert "Allocate it for the longest sequence" in advice and "dynamic_arg_dims" not in advice


@pytest.mark.parametrize("name", NEED_TRITON)
def test_a_kernel_that_needs_triton_still_hits_with_its_tuning(warm, name):
    assert_hit(warm[name])


def test_a_frame_that_is_traced_loads_its_graph_with_no_c_compiler(project, first):
    traced = run(project, "optimizer_step", **WARM, **BARE, MAGI_COMPILE_AOT=0)
    assert traced.report["traced"] and traced.report["stats"]["graph_hits"]
    outside.assert_untuned(traced)


@pytest.mark.parametrize("name", EVERY)
def test_show_says_how_a_graph_loads_and_why(project, first, name):
    shown, because = cli(project, "show", name), PROGRAMS[name].because
    assert shown["loads"] == ["torch" if because else "direct"]
    assert because in "".join(shown["loads_because"]) if because else not shown["loads_because"]


def test_one_setting_sends_stored_graphs_through_torch_with_their_tuning(project, plain):
    names = ["dropout_training", "matmul_template", "user_kernels"]
    outcomes = start(project, "magicache", names, **WARM, MAGICACHE_DIRECT_LOAD="off")()
    for name in names:
        assert_hit(outcomes[name])
        assert_like(outcomes[name], plain[name])
    report = outcomes[names[0]].report
    assert "torch._inductor" in report["imported"] and any(file.endswith(".cubin") for file in report["files"])


def test_a_host_with_another_cpu_shares_only_graphs_without_cpp_kernels(project, plain):
    settings = {**WARM, **OTHER_CPU, "MAGICACHE_ON_MISS": "error"}
    waits = [start(project, "magicache", [name], **settings) for name in ("dropout_training", "cpu_and_cuda")]
    outcome = waits[0]()["dropout_training"]
    assert_hit(outcome)
    assert_like(outcome, plain["dropout_training"])
    assert "CacheMissError" in (error := waits[1](check=False).stderr.splitlines()[-1]) and ": cpu" in error


def test_a_cpu_model_does_not_start_cuda(project, first):
    outcome = run(project, "cpu_model", **WARM, **BARE)
    assert_hit(outcome)
    assert not outcome.report["has_context"] and outcome.report["imported"] == []


def test_a_cpu_model_that_was_stored_beside_a_gpu_hits_without_one(project, plain):
    outcome = run(project, "cpu_model", **WARM, **BARE, CUDA_DOUBLE_DEVICES=0, CUDA_VISIBLE_DEVICES="")
    assert_hit(outcome)
    assert outcome.report["imported"] == []
    outside.assert_close(*(torch.load(each.results)[0] for each in (outcome, plain["cpu_model"])))


@needs_double
def test_another_gpu_misses_and_explain_names_both(project, first):
    refused = start(project, "magicache", ["mlp"], **OTHER_GPU, MAGICACHE_ON_MISS="error")(check=False)
    assert "CacheMissError" in refused.stderr
    words = " ".join(project.run("-m", "magicache", "explain", "mlp").stdout.split())
    assert "cuda NVIDIA H100 80GB HBM3 (sm_90, 132 processors) → NVIDIA A100 (sm_80, 108 processors)" in words


def test_an_edited_triton_kernel_is_a_miss(project, first):
    outside.assert_stored(run(project, "user_kernels", **WARM, KERNEL_GAIN=3))


@needs_double
def test_each_device_gets_its_own_copy_of_a_kernel(project):
    waits = [start(project, tool, ["two_devices"], CUDA_DOUBLE_DEVICES=2) for tool in ("torch", "magicache")]
    plain, _ = (wait()["two_devices"] for wait in waits)
    outcome = run(project, "two_devices", **WARM, **BARE, CUDA_DOUBLE_DEVICES=2)
    assert_hit(outcome)
    assert_like(outcome, plain)
    assert [launch[3] for launch in cubins(outcome.steps[-1])] == ["cuda:1", "cuda:0"]


@pytest.fixture(scope="module")
def placed(project):
    """Under torch.compile; then a cold run, a second one with misaligned weights and all backwards, and a warm one."""
    names, two = ["weights_in_a_flat_buffer", *SECOND_GPU], {"CUDA_DOUBLE_DEVICES": 2}
    waits = start(project, "torch", names[:1], RUN=2), start(project, "magicache", names, **two)
    runs = [wait() for wait in waits]
    return runs + [start(project, "magicache", names, **two, **more)() for more in ({"RUN": 2}, WARM | BARE)]


@needs_double
@pytest.mark.parametrize("name", SECOND_GPU)
def test_a_backward_on_a_gpu_that_is_not_the_current_one_stays_there(placed, name):
    *_, tuned, warm = placed
    assert_hit(warm[name])
    assert_like(warm[name], tuned[name])
    assert {launch[3] for launch in cubins(warm[name].steps[-1])} == {"cuda:1"}


@needs_double
def test_weights_that_are_not_aligned_get_kernels_of_their_own(placed):
    plain, aligned, misaligned, warm = (run["weights_in_a_flat_buffer"] for run in placed)
    assert cubins(aligned.steps[-1]) != cubins(plain.steps[-1])
    assert_like(misaligned, plain)
    assert_hit(warm)
    assert_like(warm, plain)


def test_a_python_without_memfd_create_loads_both_kinds_of_kernel(project, plain):
    outcome = run(project, "cpu_and_cuda", **WARM, **BARE, NO_MEMFD=1)
    assert_hit(outcome)
    assert_like(outcome, plain["cpu_and_cuda"])


@needs_double
@pytest.mark.parametrize("direct", ["on", "off"])
def test_a_rank_on_another_gpu_hits_and_launches_only_there(project, plain, direct):
    names, settings = ["mlp", "dropout_training", "user_kernels"], {"CUDA_DOUBLE_DEVICES": 2, "CURRENT_DEVICE": 1}
    for name, outcome in start(project, "magicache", names, **WARM, **settings, MAGICACHE_DIRECT_LOAD=direct)().items():
        assert_hit(outcome)
        assert outcome.steps[-1] == [line.replace("cuda:0", "cuda:1") for line in plain[name].steps[-1]]


@needs_double
def test_a_rank_launches_what_torch_compile_does_for_it_unless_bucketing_has_put_another_rank_in(new_project):
    project, names = new_project(), ["tensor_parallel", "bucketed_collectives"]
    rank_0, rank_1 = ({"CUDA_DOUBLE_DEVICES": 2, "CURRENT_DEVICE": rank} for rank in (0, 1))
    waits = start(project, "magicache", names, **rank_0), start(project, "torch", names, RUN=2, **rank_1)
    _, plain = (wait() for wait in waits)
    other = start(project, "magicache", names, RUN=2, **rank_1)()
    assert_hit(other["tensor_parallel"])
    assert "cuda:1" in str(other["tensor_parallel"].steps) and "cuda:0" not in str(other["tensor_parallel"].steps)
    assert other["bucketed_collectives"].report["traced"]
    again = run(project, "bucketed_collectives", **WARM, **rank_1)
    assert_hit(again)
    assert_like(other["tensor_parallel"], plain["tensor_parallel"])
    assert_like(again, plain["bucketed_collectives"])


@needs_double
def test_a_frame_that_may_know_its_gpus_index_is_not_shared(project):
    project.write(
        "indices.py",
        """
        import sys, torch, magicache
        from tests.support.inside import report

        torch.cuda.set_device(int(sys.argv[1]))
        GAINS = {torch.device("cuda", index): index + 2 for index in range(2)}
        untraced = torch.compiler.allow_in_graph(lambda x: x + x.device.index)
        for function in (
            lambda x: x + torch.ones(2, device=x.device),
            lambda x: x + x.device.index,
            lambda x: x + x.get_device(),
            lambda x: x * GAINS[x.device],
            lambda x: x + int(str(x.device)[-1]),
            lambda x: x + (f"{x.device}" == "cuda:0"),
            lambda x: x + ("%s" % x.device == "cuda:0"),
            lambda x: x + ("0" in str([x.device])),
            lambda x: x + (x.device == torch.device("cuda:0")),
            lambda x: x.to("cuda:0") + 1,
            lambda x: x.to(0) + 1,
            lambda x: x.cuda(0) + 1,
            lambda x: torch.ones(2, device=0),
            lambda x: untraced(x),
        ):
            magicache.compile(function, backend="aot_eager")(torch.ones(2, device="cuda"))
            report()
        """,
    )
    runs = [project.run("indices.py", index, CUDA_DOUBLE_DEVICES=2).reports for index in (0, 1)]
    assert runs[0][-1]["stats"]["errors"] == 0
    assert [report["stats"]["hits"] for report in runs[1]] == [1] * 14


def test_the_comparison_of_numbers_tells_rounding_from_a_wrong_result():
    x = torch.linspace(-3, 3, 100)
    outside.assert_close(x * (1 + 1e-5), x)
    with pytest.raises(AssertionError):
        outside.assert_close(x.roll(1), x)


def test_doctor_checks_the_device(project):
    checks = {check["name"]: check for check in cli(project, "doctor", "--device", "cuda")["checks"]}
    assert checks["device"]["status"] == "ok", checks["device"]


def test_the_background_serves_a_cpu_model_on_a_gpu_host_and_then_the_scripts_own_kernel(project):
    project.write(
        "server.py",
        """
        import time, torch, triton, triton.language as tl, magicache
        from magicache.runtime.background import process
        from tests.support.inside import report

        @triton.autotune([triton.Config({"BLOCK": 64})], key=[])
        @triton.jit
        def halve(pointer, BLOCK: tl.constexpr):
            places = pointer + tl.arange(0, BLOCK)
            tl.store(places, tl.load(places) / 2)

        @torch.library.triton_op("server::halved", mutates_args=())
        def halved(x: torch.Tensor) -> torch.Tensor:
            torch.library.wrap_triton(halve)[(1,)](x := x.clone())
            return x

        def serve(function, x, hits):
            deadline = time.monotonic() + 300
            while magicache.stats()["hits"] < hits and not magicache.stats()["errors"] and time.monotonic() < deadline:
                function(x)
                time.sleep(0.1)

        process.NICENESS = 0  # other tests keep every core busy
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        serve(magicache.compile(lambda x: x.sin(), backend="aot_eager"), torch.ones(4), hits=1)
        serve(magicache.compile(lambda x: halved(x).sin()), torch.ones(64, device="cuda"), hits=2)
        report()
        """,
    )
    served = project.run("server.py", MAGICACHE_ON_MISS="background", MAGICACHE_DIR=project.folder / "both")
    assert served.report["stats"]["hits"] == 2 and "magicache: warning" not in served.stderr, served.stderr
