"""Print what a program can see of its process after torch.compile, and after one call.

python process.py TOOL [QUESTION ...]

A question may import the compiler, and so change the answers to others. Each is therefore asked in a child of its own.
"""

import functools
import io
import json
import os
import pickle
import random
import sys
import warnings

import torch

QUESTIONS = {}


def question(function):
    QUESTIONS[function.__name__] = function
    return function


@question
def checks_of_distributions(model):
    return torch.distributions.Bernoulli(0.5).log_prob(torch.tensor(0.3)).item()


@question
def checks_that_were_turned_on_again(model):
    torch.distributions.Distribution.set_default_validate_args(True)
    torch.compile(lambda x: x + random.random(), backend="eager")(torch.ones(1))
    return torch.distributions.Normal(0.0, -1.0).scale.item()


@question
def settings_of_the_process(model):
    modes = [torch.is_grad_enabled(), torch.is_anomaly_enabled(), str(torch.get_default_dtype())]
    errors = [str(entry) for entry in warnings.filters if entry[0] == "error"]
    return [*modes, errors, sys.getrecursionlimit(), os.environ["TORCHINDUCTOR_CACHE_DIR"], os.getcwd()]


@question
def random_numbers(model):
    return [torch.rand(1).item(), random.random()]


@question
def name_of_the_wrapper(model):
    return [type(model).__name__, model.__class__.__name__, str(type(model)), repr(model), list(model.state_dict())]


@question
def class_of_the_wrapper(model):
    return isinstance(model, torch._dynamo.eval_frame.OptimizedModule)


@question
def config_of_autograd(model):
    torch._functorch.config.activation_memory_budget = 0.5
    return torch._functorch.config.activation_memory_budget


@question
def submodules(model):
    """Ask for each module that torch alone had imported, and for some that it had not."""
    with open("modules.json") as file:
        names = json.load(file)[str(CALLS)]
    names += ["torch.utils.benchmark", "torch.distributed.pipelining", "torch.nn.no_such_thing"]
    return [name for name in names if not is_reachable(name)]


def is_reachable(name):
    first, *rest = name.split(".")
    found = sys.modules[first]
    return functools.reduce(lambda owner, part: getattr(owner, part, None), rest, found) is not None


@question
def ops_of_the_compiler(model):
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor
    return [quantize(torch.ones(1), 0.5, 0, 0, 9, torch.uint8).item(), hasattr(torch.ops.prims, "no_such_op")]


@question
def jagged_batch(model):
    return torch.load("jagged.pt").values().tolist()


@question
def saved_model(model):
    file = io.BytesIO()
    torch.save(model, file)
    return [b"magicache" in file.getvalue(), type(pickle.loads(pickle.dumps(model))).__name__]


def ask(name, model):
    reading, writing = os.pipe()
    if not os.fork():
        random.seed(0)  # Python seeds a child anew
        try:
            answer = QUESTIONS[name](model)
        except Exception as error:
            answer = f"raised {type(error).__name__}"
        os.write(writing, json.dumps([answer, "torch._dynamo" in sys.modules]).encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as file:
        answer, has_compiler = json.load(file)
    os.wait()
    return {"answer": answer, "has compiler": has_compiler}


def prepare_files(modules):
    with open("modules.json", "w") as file:
        json.dump(modules, file)
    if not os.fork():  # saving imports more modules
        torch.save(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), "jagged.pt")
        os._exit(0)
    os.wait()


tool, *names = sys.argv[1:]
del os.environ["TORCHINDUCTOR_CACHE_DIR"]
if tool == "ours":
    import magicache

    magicache.install()
torch.manual_seed(0)
model, seen, modules = torch.compile(torch.nn.Linear(2, 2)), {}, {}
for CALLS in (0, 1):
    if CALLS:
        model(torch.ones(2)).sum().backward()
    if tool == "torch":
        public = (name for name in sys.modules if name.startswith("torch.") and ("._" not in name or not CALLS))
        modules[CALLS] = [name for name in public if not name.startswith("torch.ops") and is_reachable(name)]
        prepare_files(modules)
    seen |= {f"{name} after {CALLS} calls": ask(name, model) for name in names or QUESTIONS}
print(json.dumps(seen))
