import os

import pytest

from tests.support.cases import assert_hit, assert_stored, names_in

pytestmark = pytest.mark.zoo
ALWAYS_WITH_INDUCTOR = ("llama_generate_with_a_static_cache", "llama_training", "conv_net_with_batch_norm")


@pytest.mark.parametrize("name", names_in("zoo"))
def test_a_library_model_hits_on_a_new_machine(project, name):
    backend = "inductor" if name in ALWAYS_WITH_INDUCTOR else os.environ.get("ZOO_BACKEND", "inductor")
    assert_stored(project.cases("zoo", name, RUN=1, BACKEND=backend)[name])
    assert_hit(project.cases("zoo", name, RUN=2, BACKEND=backend, new_machine=True)[name])


@pytest.mark.parametrize("name", names_in("libraries"))
def test_a_model_that_uses_a_library_hits_on_a_new_machine(project, name):
    assert_stored(project.cases("libraries", name, RUN=1, BACKEND="inductor")[name])
    assert_hit(project.cases("libraries", name, RUN=2, BACKEND="inductor", new_machine=True)[name])


def test_importing_torchao_changes_no_key(project):
    project.write("plain.py", "import torch, magicache\nmagicache.compile(torch.nn.Linear(2, 2))(torch.ones(2))")
    project.write("with_it.py", "import torchao.quantization\nimport plain")
    project.run("plain.py")
    project.run("with_it.py", MAGICACHE_ON_MISS="strict")
