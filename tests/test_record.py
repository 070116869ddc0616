import pickle
from dataclasses import field

import pytest

from magicache.record import Record


class Job(Record):
    name: str
    tries: int = 1
    notes: list = field(default_factory=list, compare=False)
    password: str = field(default="", repr=False)


def test_fields_are_given_by_place_or_name_or_take_their_default():
    assert vars(Job("a", password="p")) == {"name": "a", "tries": 1, "notes": [], "password": "p"}
    assert Job("a").notes is not Job("a").notes


@pytest.mark.parametrize(
    "make", [Job, lambda: Job("a", tires=2), lambda: Job("a", name="b"), lambda: Job("a", 1, [], "", "one more")]
)
def test_wrong_fields_are_refused(make):
    with pytest.raises(TypeError):
        make()


def test_it_is_compared_and_shown_by_the_fields_that_allow_it():
    assert {Job("a", notes=[1]), Job("a", notes=[2])} == {Job("a")}
    assert Job("a") != Job("a", password="p")
    assert repr(Job("a", password="p")) == "Job(name='a', tries=1, notes=[])"


def test_it_is_changed_only_in_a_copy():
    job = Job("a")
    with pytest.raises(AttributeError):
        job.tries = 2
    assert pickle.loads(pickle.dumps(job.replace(tries=2))) == Job("a", 2) != job
