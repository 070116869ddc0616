"""Twenty steps of training. Both runs use one seed, so their losses and gradient norms must be the same bits."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.inside import case

STEPS = 20


class Model(nn.Module):
    def __init__(self, dropout=0.0, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight
        self.block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Dropout(dropout))

    def forward(self, ids):
        x = self.embed(ids)
        x = x + (checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x))
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), ids.roll(1, 1).flatten())


def train(compile, context=contextlib.nullcontext, batches=1, passes=1, evaluate=False, optimizer=None, **design):
    torch.manual_seed(0)
    model = compile(Model(**design))
    if optimizer:
        step = compile(optimizer(model.parameters()).step)
    else:

        @torch.no_grad()
        def step():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad

    seen = []
    for _ in range(STEPS):
        model.zero_grad()
        for _ in range(batches):
            with context():
                loss = model(torch.randint(16, (2, 5)))
            for left in reversed(range(passes)):
                loss.backward(retain_graph=left > 0)
        seen += [loss.detach(), nn.utils.get_total_norm([p.grad for p in model.parameters()])]
        step()
        if evaluate:
            with torch.no_grad():
                seen.append(model.eval()(torch.randint(16, (2, 5))))
            model.train()
    return seen


@case(slack=1e-3)
def tied_weights_with_accumulation_and_a_retained_graph(compile):
    return train(compile, batches=2, passes=2)


@case(slack=0.15)
def autocast_with_checkpointing(compile):
    return train(compile, context=lambda: torch.autocast("cpu", torch.bfloat16), checkpointed=True)


@case(like_eager=False)  # Inductor draws other random numbers than eager does
def dropout_with_train_and_eval_in_turn(compile):
    return train(compile, evaluate=True, dropout=0.2, checkpointed=True)


@case(slack=1e-3)
def compiled_optimizer_step(compile):
    return train(compile, optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=0.01))


@case(slack=2e-2)  # it computes in bfloat16
def muon_step_inside_a_function(compile):
    torch.manual_seed(0)
    weight = torch.randn(4, 4, requires_grad=True)
    muon = torch.optim.Muon([weight])
    step, seen = compile(lambda: muon.step()), []
    for _ in range(STEPS):
        weight.grad = torch.randn(4, 4)
        step()
        seen += [weight.detach().clone(), muon.state[weight]["momentum_buffer"].clone()]
    return seen


@case(slack=1e-3)
def compiled_sgd_step_with_momentum(compile):
    return train(compile, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9))
