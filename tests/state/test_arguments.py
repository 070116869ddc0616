import collections

import torch

from magicache.state.arguments import has_tensors, leaves_of, tensors_in


def test_tensors_are_named_by_position_and_those_of_a_module_by_path():
    x, layer = torch.ones(1), torch.nn.Linear(1, 1, bias=False)
    value = [collections.OrderedDict(password=x), (3, layer)]
    assert [(name, id(tensor)) for name, tensor in tensors_in(value, "batch")] == [
        ("batch[0][0]", id(x)),
        ("batch[1][1].weight", id(layer.weight)),
    ]
    assert has_tensors(value) and not has_tensors({"sizes": [1, 2]})


def test_no_code_of_a_container_runs_and_one_that_holds_itself_ends():
    class Lazy(list):
        def __iter__(self):
            raise AssertionError

    cycle = Lazy([1])
    cycle += [cycle] * 100
    assert len([*leaves_of(cycle)]) == 101
