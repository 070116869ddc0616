"""After `install()`, the Triton kernels that eager code launches are built and tuned once for all machines."""

import os
import shutil

from tests.cuda import outside

pytestmark = outside.needs_cuda
JOB = """
    import os, torch, magicache
    magicache.install()
    import triton, triton.language as tl
    import gains
    from tests.support.inside import report

    built, timed = [], []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: built.append(not cache_hit)

    def bench(call, quantiles):
        timed.append(call())
        return [-len(timed)] * 3  # the last wins

    configs = [triton.Config({"BLOCK": size, "DTYPE": tl.float32}) for size in (64, 128)]

    @triton.autotune(configs, key=["count"], do_bench=bench)
    @triton.jit
    def scale(values, count, ROUNDS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(values + at, (gains.GAIN * ROUNDS * tl.load(values + at, at < count)).to(DTYPE), at < count)

    kernel = scale[(4,)](torch.ones(256, device="cuda"), 256, ROUNDS=int(os.environ.get("ROUNDS", 1)))
    report(built=sum(built), timed=len(timed), block=scale.best_config.kwargs["BLOCK"], code=kernel.asm["ttir"])
"""


def test_a_new_machine_builds_and_tunes_nothing_and_an_edit_is_noticed(project):
    remote = {"MAGICACHE_REMOTE": project.folder / "remote", "MAGICACHE_SIGNING_KEY": "k" * 32}

    def run(machine, gain="3.0", **settings):
        project.write("gains.py", f"import triton.language as tl\nGAIN = tl.constexpr({gain})")
        folders = {"MAGICACHE_DIR": project.folder / machine, "TRITON_CACHE_DIR": project.folder / f"{machine}-triton"}
        report = project.run("job.py", **remote, **folders, **settings).report
        assert report["stats"]["errors"] == 0
        return report["built"], report["timed"], report["block"], gain[0] + ".000000e+00" in report["code"]

    project.write("job.py", JOB)
    assert run("one") == (2, 2, 128, True)
    assert run("two", CC=shutil.which("false") or os.devnull) == (0, 0, 128, True)
    assert run("two", gain="5.0") == (2, 2, 128, True)  # Triton's own key is the same
    assert run("two", ROUNDS=2)[:2] == (2, 2)  # and so is its key for the tuning
