"""CUDA graphs load through torch. These need a GPU and no network."""

import pytest
import torch

from tests.support.cases import assert_hit, assert_stored, names_in

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("name", names_in("gpu"))
def test_a_hit_neither_traces_nor_compiles_nor_tunes(project, name):
    cold = project.cases("gpu", name, RUN=1, BACKEND="inductor")[name]
    assert_stored(cold)
    # Triton builds its launcher with the C compiler, so PATH stays; torch's cache, with Triton's in it, is new.
    settings = {"TORCHINDUCTOR_CACHE_DIR": project.folder / "new", "MAGICACHE_ON_MISS": "error", "FORBID_BUILDS": 1}
    assert_hit(project.cases("gpu", name, RUN=2, BACKEND="inductor", **settings)[name])


def test_an_edited_triton_kernel_is_a_miss(project):
    name = "user_triton_kernel"
    assert_stored(project.cases("gpu", name, BACKEND="inductor")[name])
    assert_stored(project.cases("gpu", name, BACKEND="inductor", KERNEL_GAIN=3)[name])


def test_the_key_names_the_device_and_its_software(project):
    project.cases("gpu", "inference", BACKEND="inductor")
    records = b"".join(path.read_bytes() for path in project.cache.glob("v1/variants/*/*")).decode()
    assert all(part in records for part in ("device cuda:0", torch.cuda.get_device_name(), torch.version.cuda))
