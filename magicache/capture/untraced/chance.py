"""Notice when untraced code draws real random numbers, whichever function of torch's does it.

Note [Real random numbers]
On fake tensors a random op only becomes a node of the graph. On real ones its numbers would be baked into the graph:

    mask = F.dropout(torch.ones(8))    # in a backend. So does `nn.Linear(8, 8)`, or `x.normal_()`

No list can name all such calls. So torch's generators are compared before and after each call of a library.
"""

import ctypes

import torch

_HEAD_OF_STATE = 64  # bytes. They hold the generator's position, and its first words, which change with each refill


def position_of_generators() -> tuple[object, ...]:
    """Return a value that changes whenever one of torch's default generators is drawn from."""
    state = torch.default_generator.get_state()
    offsets = [generator.get_offset() for generator in torch.cuda.default_generators]
    return ctypes.string_at(state.data_ptr(), _HEAD_OF_STATE), *offsets
