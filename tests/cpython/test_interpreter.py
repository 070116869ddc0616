"""What is read from a running frame is what Python's own instructions then use."""

import sys

import pytest

from magicache.cpython import events, interpreter


class Recorder:
    """Notes the function of each frame of this file, and the operands of some instructions."""

    def __init__(self, counts):
        self.counts, self.functions, self.seen = counts, [], []

    def is_library(self, path):
        return path != __file__

    def on_lost(self, why):
        raise AssertionError(why)

    def on_start(self, frame):
        is_sample = frame.f_code.co_name.startswith("sample")
        self.functions += [interpreter.function_of(frame)] if is_sample else []
        return is_sample

    def on_instruction(self, frame):
        step = interpreter.steps_of(frame.f_code).get(frame.f_lasti)
        if step and step.name in self.counts:
            self.seen.append(interpreter.operands(frame, step, self.counts[step.name]))


def observed(call, **counts):
    recorder = Recorder(counts)
    with events.listening(recorder) as switch:
        switch(True)
        try:
            call()
        finally:
            switch(False)
    return recorder


TABLE = {"a": 1, "b": 2}


def sample_plain():
    return TABLE["a"]


def sample_in_a_loop_and_a_handler():
    for key in ("missing", "a"):
        try:
            TABLE[key]
        except KeyError:
            TABLE["b"]


def sample_with_cells(key="a"):
    return [lambda: key, TABLE[key]]


def sample_generator():
    key = yield
    yield TABLE[key]


def resume_generator():
    generator = sample_generator()
    next(generator)
    generator.send("b")


# So many constants that the last ones need a prefix to their instruction.
exec(compile(f"def sample_long():\n    {'; '.join(f'x = {i}.5' for i in range(300))}; TABLE['b']", __file__, "exec"))


@pytest.mark.parametrize(
    ("call", "keys"),
    [
        (sample_plain, ["a"]),
        (sample_in_a_loop_and_a_handler, ["missing", "b", "a"]),
        (sample_with_cells, ["a"]),
        (resume_generator, ["b"]),
        (globals()["sample_long"], ["b"]),
    ],
)
def test_the_operands_of_a_subscript_are_found(call, keys):
    assert observed(call, BINARY_SUBSCR=2).seen == [[TABLE, key] for key in keys]


def test_two_closures_of_one_code_object_are_told_apart():
    def make(value):
        def sample():
            return value

        return sample

    first, second = make(1), make(2)
    assert observed(lambda: (second(), first())).functions == [second, first]


def test_a_step_knows_an_update_from_a_read_and_a_result_that_is_dropped():
    def function(state):
        state.calls += 1
        print(state.limit)

    steps = interpreter.steps_of(function.__code__).values()
    assert [(step.argument, step.is_update) for step in steps if step.name == "LOAD_ATTR"] == [
        ("calls", True),
        ("limit", False),
    ]
    assert [step.is_result_unused for step in steps if step.name == "CALL"] == [True]


@pytest.mark.skipif(sys.implementation.name != "cpython", reason="the layout is CPython's")
@pytest.mark.parametrize("word", ["_FUNCTION", "_LOCALS"])
def test_another_layout_is_noticed(monkeypatch, word):
    assert interpreter.is_layout_known.__wrapped__()
    monkeypatch.setattr(interpreter, word, getattr(interpreter, word) + 1)
    assert not interpreter.is_layout_known.__wrapped__()
