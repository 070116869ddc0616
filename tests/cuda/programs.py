"""Programs for a CUDA device. Each builds its tensors, and says what to compile and what one step does with it.

They share a process, in this order. Those that import a part of the compiler themselves come last.
"""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional

from benchmarks.models import Decoder

PROGRAMS = {}
GROUPS = {}  # name of a group -> names of its programs


@dataclass
class Program:
    target: object
    step: Callable  # takes the compiled target, and gives tensors
    keywords: dict = field(default_factory=dict)


def program(group, imports=(), because=""):
    """`imports` are the modules that a hit may have imported. `because` is why the graph loads through torch."""

    def register(build):
        build.imports, build.because = imports, because
        PROGRAMS[build.__name__] = build
        GROUPS.setdefault(group, []).append(build.__name__)
        return build

    return register


def inference(target, *inputs, **keywords):
    return Program(target, torch.no_grad()(lambda compiled: compiled(*inputs)), keywords)


def training(model, *batches, **keywords):
    """Every batch goes through forward before the one backward."""

    def step(compiled):
        model.zero_grad()
        outputs = [compiled(x) for x in batches]
        sum(output.float().square().mean() for output in outputs).backward()
        return outputs, [parameter.grad for parameter in model.parameters()]

    return Program(model, step, keywords)


def layers(device="cuda"):
    return nn.Sequential(nn.Linear(128, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 128)).to(device)


def batch(rows=64, device="cuda"):
    return torch.randn(rows, 128, device=device)


def heads(length=128, dtype=torch.bfloat16):
    return torch.randn(2, 4, length, 64, device="cuda", dtype=dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 3 * 64)

    def forward(self, x):
        return x + functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


@program("direct")
def mlp():
    return inference(layers(), batch())


@program("direct")
def dropout_training():
    return training(layers().append(nn.Dropout(0.1)), batch())


@program("direct")
def late_backward():
    return training(nn.Sequential(nn.Linear(128, 512, bias=False), nn.Tanh()).cuda(), batch(), batch())


@program("direct")
def recomputed_dropout():
    return training(Checkpointed(nn.Linear(128, 128, bias=False), nn.Dropout(0.5), nn.Tanh()).cuda(), batch(), batch())


@program("direct")
def dynamic_shapes():
    batches = [batch(rows) for rows in (40, 50, 3000)]
    return Program(layers(), torch.no_grad()(lambda compiled: [compiled(x) for x in batches]), {"dynamic": True})


@program("direct")
def reductions():
    return inference(lambda x: (x.softmax(1), x.amax(0), x.cumsum(1)), torch.randn(256, 8192, device="cuda"))


@program("direct")
def autocast():
    plain = inference(layers(), batch())
    return Program(plain.target, torch.autocast("cuda", torch.bfloat16)(plain.step))


@program("direct")
def attention_at_two_lengths():
    """torch reorders its attention backends when it first chooses one, which is between these two compiles."""
    queries = [heads(128), heads(256)]

    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q) + 1

    return Program(attend, lambda compiled: [compiled(q) for q in queries], {"dynamic": False})


@program("direct")
def attention_training():
    return training(Attention().cuda().bfloat16(), heads())


@program("direct")
def random_numbers():
    return inference(lambda x: x + torch.rand_like(x) * torch.randn_like(x), batch())


@program("direct")
def written_and_misaligned_inputs():
    def add_to(total, x):
        return total.add_(x.sin()) * 2

    flat = torch.randn(2 * 8192 + 4, device="cuda")
    pairs = [(flat[:8192].clone(), flat[:8192].clone()), (flat.clone()[1:8193], flat[3:8195])]
    return Program(add_to, lambda compiled: [(compiled(*pair), pair[0]) for pair in pairs])


@program("apart")
def weights_in_a_flat_buffer():
    """The first run's weights are aligned, and the second's are not."""
    model = nn.Sequential(nn.LayerNorm(128), nn.Tanh()).cuda()
    flat, start = torch.ones(512, device="cuda"), int(os.environ.get("RUN", "1")) - 1
    model[0].weight, model[0].bias = (nn.Parameter(flat[start + at :][:128]) for at in (0, 256))
    return training(model, batch())


@program("direct")
def branches():
    def choose(flag, x):
        return torch.cond(flag, lambda x: x.sin().sum(1), lambda x: x.cos().amax(1), (x,))

    flags, x = [torch.tensor(value).cuda() for value in (True, False)], batch()
    return Program(choose, lambda compiled: [compiled(flag, x) for flag in flags])


@program("direct")
def cpu_and_cuda():
    def across(x, y):
        return (x.sin() * 2).cuda() + y.relu(), y.sum(1).cpu().exp()

    return inference(across, batch(device="cpu"), batch())


@program("direct")
def side_stream():
    plain, stream = inference(layers()[:3], batch()), torch.cuda.Stream()

    def step(compiled):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = plain.step(compiled)
        torch.cuda.current_stream().wait_stream(stream)
        return result

    return Program(plain.target, step)


@program("direct")
def matmul_template():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.LayerNorm(32)).cuda().half()
    options = {"max_autotune": True, "coordinate_descent_tuning": True, "max_autotune_gemm_backends": "TRITON"}
    return inference(model, torch.randn(32, 32, device="cuda").half(), options=options)


@program("direct")
def cpu_model():
    return inference(layers("cpu"), batch(device="cpu"))


@program("direct", imports=("sympy",))
def flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q):
        return flex_attention(q, q, q, score_mod=lambda score, batch, head, row, column: score + (row - column) / 64)

    return inference(attend, heads(dtype=torch.float16))


@program("direct", imports=("sympy", "triton"))
def user_kernels():
    from tests.cuda import kernels

    return inference(kernels.scaled_twice, batch())


_ALL = ("sympy", "triton", "torch._dynamo", "torch._inductor")


@program("direct", imports=_ALL)
def optimizer_step():
    model = nn.Linear(128, 128).cuda()
    adam = torch.optim.AdamW(model.parameters())
    model(batch()).sum().backward()
    return Program(lambda: adam.step(), lambda compiled: compiled() or list(model.parameters()))


@program("needs Triton", imports=_ALL, because="needs a cooperative grid")
def cooperative_reduction():
    options = {"triton.cooperative_reductions": True, "triton.force_cooperative_reductions": True}
    return inference(lambda x: x.sum(1), torch.randn(4, 1 << 16, device="cuda"), options=options)


@program("needs Triton", imports=_ALL, because="takes TMA descriptors")
def host_descriptors():
    from tests.cuda import kernels

    return inference(kernels.doubled_through_descriptors, batch())


@program("CUDA graphs")
def reduce_overhead():
    return inference(layers(), batch(), mode="reduce-overhead")


@program("CUDA graphs")
def reduce_overhead_training():
    return training(layers()[1:3], torch.randn(64, 256, device="cuda"), mode="reduce-overhead")


@program("CUDA graphs")
def decoding():
    model, token = Decoder(2, int(os.environ.get("KV_LENGTH", 64))).cuda(), torch.ones(1, 1, dtype=int, device="cuda")

    def next_token(model, token, position):
        return model(token, position)[:, -1].argmax(-1)

    return inference(next_token, model, token, torch.tensor([3], device="cuda"), mode="reduce-overhead", fullgraph=True)


@program("CUDA graphs")
def unpartitioned_with_odd_inputs():
    """One input is expanded, and one is misaligned after the first step."""
    options, flat = {"triton.cudagraphs": True, "graph_partition": False}, torch.randn(64 * 128 + 1, device="cuda")
    row, starts = batch(1).expand(64, 128), itertools.chain([0], itertools.repeat(1))

    def step(compiled):
        return compiled(flat[next(starts) :][: 64 * 128].view(64, 128), row)

    return Program(lambda x, y: (x + y).softmax(1), step, {"options": options})


@program("CUDA graphs")
def partitioned_around_the_cpu():
    return inference(lambda x: (x.sin().cpu() + 1).cuda().cos(), batch(), mode="reduce-overhead")


@program("CUDA graphs")
def max_autotune():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.LayerNorm(32)).cuda().half()
    return inference(model, torch.randn(32, 32, device="cuda").half(), mode="max-autotune")


class _WithBackwardOnTheCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.cpu() * 2).cuda()


@program("CUDA graphs")
def only_the_forward_is_recorded():
    """Each step's output is kept, so only the backward can tell torch's runtime that the step is over."""
    weight, kept = nn.Parameter(batch()), []

    def step(compiled):
        weight.grad = None
        kept.append(compiled())
        kept[-1].sum().backward()
        return weight.grad

    return Program(lambda: _WithBackwardOnTheCpu.apply(weight), step, {"mode": "reduce-overhead"})


@program("CUDA graphs", imports=_ALL)
def captured_recomputed_dropout():
    """The first step warms up, the second captures and replays, and the third only replays."""
    plain, x, stream, graph = recomputed_dropout(), batch(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    steps = itertools.count()

    def step(compiled):
        if (number := next(steps)) < 2:
            with torch.cuda.graph(graph, stream=stream) if number else torch.cuda.stream(stream):
                compiled(x).sum().backward()
        if number:
            graph.replay()
        return [parameter.grad for parameter in plain.target.parameters()]

    return Program(plain.target, step)


def _on_the_second_gpu(width, with_backward):
    model, x = nn.Sequential(nn.Linear(128, width, bias=False), nn.Tanh()).to("cuda:1"), batch(device="cuda:1")
    return training(model, x) if with_backward else Program(model, lambda compiled: compiled(x))


@program("apart")
def recorded_before_a_miss():
    """Another TAIL makes the frame after the graph break miss, so the compiler is imported in the middle of a step."""
    model, tail = layers(), getattr(torch, os.environ.get("TAIL", "sin"))

    def rest(x):
        return tail(x)

    def whole(x):
        y = model(x)
        print(end="")
        return rest(y)

    plain = inference(whole, batch(), mode="reduce-overhead")

    def step(compiled):
        output = plain.step(compiled).clone()
        torch.compiler.cudagraph_mark_step_begin()
        return output

    return Program(whole, step, plain.keywords)


@program("apart")
def backward_on_the_second_gpu():
    return _on_the_second_gpu(512, with_backward=True)


@program("apart")
def late_backward_on_the_second_gpu():
    """The first run stores the backward but never runs it."""
    return _on_the_second_gpu(1024, with_backward=os.environ.get("RUN") == "2")


@program("apart")
def two_devices():
    batches = [batch(device=f"cuda:{index}") for index in (1, 0)]
    return Program(lambda x: x.softmax(1) + 1, lambda compiled: [compiled(x) for x in batches])


@program("apart")
def backward_if_asked():
    """Without BACKWARD, the backward is compiled and stored but never run."""
    plain, x = late_backward(), batch()
    return plain if os.environ.get("BACKWARD") else Program(plain.target, lambda compiled: compiled(x))


@program("apart")
def with_a_head():
    """HEAD names the last op, which has a kernel of its own."""
    model, head = nn.Linear(128, 128).cuda(), getattr(torch, os.environ.get("HEAD", "sin"))
    return inference(lambda x: head(model(x.tanh())), batch(4096))


@program("apart")
def repeated_blocks():
    model = nn.Sequential(*(nn.Sequential(layers(), nn.Tanh()) for _ in range(4)))
    return training(model, batch(), split_blocks=True)


def _join_a_job():
    """Be one of two ranks on a fake group, each of which has its own GPU."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=torch.cuda.current_device(), world_size=2)


@program("apart")
def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    _join_a_job()
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).cuda()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    plain = training(parallelize_module(model, init_device_mesh("cuda", (2,)), plan, src_data_rank=None), batch())

    def step(compiled):
        outputs, gradients = plain.step(compiled)
        return outputs, [gradient.to_local() for gradient in gradients]

    return Program(model, step)


@program("apart")
def bucketed_collectives():
    import torch.distributed._functional_collectives as collectives

    def gather(*shards):
        return [collectives.all_gather_tensor(shard, 0, torch.distributed.group.WORLD).sin() for shard in shards]

    _join_a_job()
    mode = "bucket_all_gathers_bucket_mode" if torch.__version__ >= "2.13" else None
    options = {"bucket_all_gathers_fx": "all"} | ({mode: "custom_ops"} if mode else {})
    return inference(gather, batch(), batch(), options=options)
