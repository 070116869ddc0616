import collections

import torch

from magicache.api.dynamic_dims import declared_dims


def test_a_declared_dim_reaches_the_tensors_of_a_mapping_within_a_list():
    ids = torch.ones(2, 3)
    found = declared_dims(lambda batches: None, {"batches": (-1,)}, [[collections.UserDict(ids=ids)]], {})
    assert [(id(tensor), dim) for tensor, dim in found] == [(id(ids), 1)]
