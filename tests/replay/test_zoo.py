import pytest

from tests.support.cases import assert_hit, assert_stored, names_in

pytestmark = pytest.mark.zoo


@pytest.mark.parametrize("name", names_in("zoo"))
def test_a_library_model_hits_on_a_new_machine(project, name):
    assert_stored(project.cases("zoo", name, RUN=1, BACKEND="inductor")[name])
    assert_hit(project.cases("zoo", name, RUN=2, BACKEND="inductor", new_machine=True)[name])
