"""Uses every public name and keyword of d870568. That release ran this to write the files beside it."""

import pickle
import random
import sys

import torch
from torch import nn

import magicache
from magicache import CacheMissError, ConfigError, MagicacheError, compile, install, magi_compile, stats


@magi_compile(backend="eager", model_tag="Net", extra_key="1", dynamic_arg_dims={"x": 0}, enable_if=lambda: True)
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Decoder:
    def decode(self, x):
        return x + 1

    def __call__(self, x):
        return x - 1


@compile(backend="eager", dynamic=False, fullgraph=False, aot=True, disable=False, mode=None, options=None)
def noisy(x):
    return x * random.randint(1, 5)


x = torch.ones(3, 2)
assert Net(2, 2)(x).shape == noisy(x).shape
assert issubclass(CacheMissError, MagicacheError) and issubclass(ConfigError, MagicacheError)
counts = "hits misses graph_hits graph_misses fallbacks errors timeouts remote_hits remote_errors"
assert stats().keys() >= {*counts.split(), "compile_seconds", "saved_seconds"}
install()
if sys.argv[1] == "save":
    models = [compile(Decoder(), backend="eager", method_name="decode"), magicache.compile(Decoder(), backend="eager")]
    with open(sys.argv[2], "wb") as file:
        pickle.dump([*models, torch.compile(nn.ReLU(), backend="eager")], file)
else:
    with open(sys.argv[2], "rb") as file:
        decoder, called, wrapped = pickle.load(file)
    before = stats()["misses"]
    assert [y.sum() for y in (decoder.decode(x), called(x), wrapped(x))] == [12, 0, 6]
    assert stats()["misses"] == before + 3
