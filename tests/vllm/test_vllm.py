"""The real vLLM starts under `magicache run` as it does alone. No kernel runs under the double of the driver."""

import sys

import pytest

pytestmark = pytest.mark.vllm
OFFLINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "FLASHINFER_NO_DOWNLOAD"), 1),
    **dict.fromkeys(("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ENABLE_V1_MULTIPROCESSING"), 0),
    **dict.fromkeys(("VLLM_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
    "NCCL_SOCKET_IFNAME": "lo",
}
MODES = {"default": {}, "without_aot": {"VLLM_USE_AOT_COMPILE": 0}, "stock": {}}


def launches(project, mode, name, *prefix, **more):
    """Start vLLM with empty caches of its own. Return its log, and each kernel that its three steps launched."""
    folder = project.folder / name
    folder.mkdir()
    caches = {"VLLM_CACHE_ROOT": folder / "vllm", "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}
    settings = OFFLINE | MODES[mode] | caches | {"TRITON_CACHE_DIR": project.torch_cache / "triton"}
    # Tuning is a race, so two starts would choose other kernels.
    settings |= {"TORCHINDUCTOR_DETERMINISTIC": 1, "PYTHONHASHSEED": 0, "CUDA_DOUBLE_TRACE": folder / "trace"}
    run = project.run(*prefix, "-m", "tests.vllm.offline", mode, **settings | more)
    steps = (folder / "trace").read_text().partition("note\tsteps")[2].partition("note\tend")[0]
    return run.stderr, [line.split("\t")[:5] for line in steps.splitlines()[1:]]


@pytest.mark.parametrize("mode", MODES)
def test_vllm_launches_the_same_kernels_with_and_without_magicache(project, mode):
    _, alone = launches(project, mode, "alone")
    log, with_us = launches(project, mode, "with_us", "-m", "magicache", "run", "--", sys.executable)
    assert any(kind == "cubin" and name.startswith("triton_") for kind, name, *_ in alone)
    assert with_us == alone
    assert log.count("magicache: warning") == 1 and "nothing was cached, and torch.compile did the work: vLLM" in log


def test_a_new_machine_builds_none_of_vllms_own_kernels(project):
    """vLLM's graphs come from its own cache. With `false` for a C compiler, no launcher can be built either."""
    shared = {"VLLM_CACHE_ROOT": project.folder / "vllm", "MAGICACHE_LOG": "info"}
    runs = []
    for machine, more in (("first", {}), ("second", {"CC": "false"})):
        more |= shared | {"TRITON_CACHE_DIR": project.folder / f"{machine}-triton"}
        runs.append(launches(project, "default", machine, "-m", "magicache", "run", "--", sys.executable, **more))
    (first, launched), (second, launched_again) = runs
    assert first.count("Triton kernels: stored") > 10
    assert "Triton kernels: " not in second
    assert launched_again == launched
