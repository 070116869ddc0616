"""The pieces of a graph run as one autograd function, in a warm process and after the first call of a cold one."""

import pytest

PROGRAM = """
    import sys, torch
    from tests.cases.blocks import Block, Stack, WIDTH
    from tests.support.inside import magicache, report

    class Peeking(Block):
        '''The next block reads its second result, but gives it no gradient.'''

        def forward(self, x, earlier):
            hidden = self.up(self.norm(x))
            return x + self.down(hidden.sin()) + earlier.detach().mean(), hidden

    class Model(Stack):
        def forward(self, x):
            x = earlier = self.first(x)
            skip = x = x.tanh()
            for block in self.blocks:
                x, earlier = block(x, earlier)
            return self.last(x + skip), skip

    def functions_under(node):
        below = (functions_under(each) for each, _ in node.next_functions if each)
        return {node}.union(*below) if "AccumulateGrad" not in node.name() else set()

    tool, backend = sys.argv[1:]
    if tool == "torch":  # which otherwise refuses to retain the graph
        import torch._functorch.config
        torch._functorch.config.donated_buffer = False
    torch.manual_seed(0)
    model, counts, gradients = Model(Peeking), [], []
    model.blocks[3].up.weight = model.blocks[0].up.weight
    options = {"split_blocks": True} if tool == "ours" else {}
    step = (magicache.compile if tool == "ours" else torch.compile)(model, backend=backend, **options)
    for call in range(4):
        model.zero_grad()
        last, skip = step(torch.randn(3, WIDTH))
        counts.append(len(functions_under(last.grad_fn)))
        if call == 3:
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
                (last.sum() + skip.sum()).backward()
        elif call == 2:
            last.sum().backward(retain_graph=True)
            last.square().sum().backward()
        else:
            (last if call else skip).sum().backward()
        gradients += [value for weight in model.parameters() for value in weight.grad.flatten().tolist()]
    report(counts=counts, gradients=gradients)
"""


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_pieces_make_one_autograd_function_with_the_gradients_of_torch(project, backend):
    project.write("main.py", PROGRAM)
    plain = project.run("main.py", "torch", "aot_eager").report
    cold, warm = (project.run("main.py", "ours", backend) for _ in range(2))
    assert cold.report["counts"][0] > 4 and cold.report["counts"][1:] == [1, 1, 1]
    assert warm.report["counts"] == [1, 1, 1, 1] and warm.report["stats"]["hits"] == 1
    for run in (cold, warm):
        assert run.report["gradients"] == pytest.approx(plain["gradients"], abs=1e-4)
        assert "without compiled autograd" not in run.stderr
