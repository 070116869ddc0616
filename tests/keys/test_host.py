"""A graph for the CPU serves every machine that can run it."""

import platform
import subprocess

import pytest

from magicache.keys import cpu

SCRIPT = """
    import sys, torch, magicache
    from tests.support.inside import report

    torch.set_num_threads(int(sys.argv[2]))
    if sys.argv[3:]:
        from magicache.keys import cpu
        flags = cpu._flags()
        cpu._flags = lambda: flags | {"avx_of_the_future"}
    x = torch.randn(512, 512)
    got = magicache.compile(lambda x: x.sin().sum(1), backend=sys.argv[1])(x)
    assert torch.allclose(got, x.sin().sum(1), atol=1e-3)
    report()
"""


@pytest.fixture
def project(project):
    project.write("main.py", SCRIPT)
    return project


def test_flags_of_the_kernel_and_the_hypervisor_do_not_count():
    incidental = (
        "hypervisor ibrs stibp ssbd md_clear flush_l1d arch_capabilities pti smap smep sme_coherent sev tsc_known_freq"
    )
    assert not any(map(cpu._is_of_instructions, incidental.split()))
    assert all(map(cpu._is_of_instructions, ["avx2", "avx512_bf16", "amx_tile", "fma", "sse4_2", "asimddp", "sve2"]))


def test_a_graph_without_kernels_serves_any_cpu_and_thread_count(project):
    project.run("main.py", "aot_eager", 2)
    assert not project.run("main.py", "aot_eager", 1, "another cpu").report["traced"]


@pytest.mark.slow
def test_kernels_name_the_setting_that_lets_them_serve_another_thread_count(project):
    project.run("main.py", "inductor", 2)
    refused = project.run("main.py", "inductor", 3, MAGICACHE_ON_MISS="strict", check=False).stderr
    assert "num_threads 2 → 3" in refused and "TORCHINDUCTOR_CPP_DYNAMIC_THREADS=1" in refused
    project.run("main.py", "inductor", 2, TORCHINDUCTOR_CPP_DYNAMIC_THREADS=1)
    for threads in (1, 5):
        assert not project.run("main.py", "inductor", threads, TORCHINDUCTOR_CPP_DYNAMIC_THREADS=1).report["traced"]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="levels are of x86-64")
def test_kernels_for_a_level_use_nothing_newer_and_serve_other_cpus(project):
    project.run("main.py", "inductor", 1, MAGICACHE_CPU="x86-64-v2")
    assert not project.run("main.py", "inductor", 1, "another cpu", MAGICACHE_CPU="V2").report["traced"]
    blobs = [path.read_bytes().partition(b"\n")[2] for path in project.cache.glob("v1/blobs/*/*")]
    [kernel] = [blob for blob in blobs if blob.startswith(b"\x7fELF")]
    (project.folder / "kernel.so").write_bytes(kernel)
    code = subprocess.check_output(["objdump", "-d", project.folder / "kernel.so"], text=True)
    assert "addss" in code and "vaddss" not in code and "ymm" not in code
