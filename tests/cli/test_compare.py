import json
import re
import shlex
import sys
import time

import pytest

from magicache.cli.compare import verdict
from magicache.cli.compare.steps import Point, read_steps
from magicache.cli.launch import Outcome
from magicache.errors import MagicacheError
from magicache.store import Event, counters

TRAINER = """
    import torch

    def corrupt_backward(joint, inputs):
        for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.exp.default
        joint.recompile()
        return joint

    from torch._functorch import config
    config.joint_custom_pass = corrupt_backward
    weight = torch.linspace(1, 7, 8, requires_grad=True)
    loss_of = torch.compile(lambda w: w.sin().sum(), backend="aot_eager")
    for step in (1, 2, 3):
        loss = loss_of(weight)
        loss.backward()
        print(f"step: {step}  loss: {loss:.6f}  grad_norm: {weight.grad.norm():.6f}")
"""

# Notes the events that a compiled trainer would, and so needs no torch.
STAND_IN = """
    import os, sys
    from magicache.config import Settings
    from magicache.store import Event, Store

    store = Store(Settings.from_environment())
    is_warm = os.path.exists(store.settings.dir) and "unsteady" not in sys.argv
    store.note(Event("hit", "Net") if is_warm else Event("graph_miss", "Net", "global GAIN: 2 → 3"))
    print("step: 1  loss:", os.environ.get("LOSS", 1))
"""


def compare(project, script, *options, argument=""):
    project.write("train.py", script)
    arguments = ("-m", "magicache", "compare", "--json", *options, "--", sys.executable, "train.py", argument)
    remote = {"MAGICACHE_REMOTE": project.folder / "remote", "MAGICACHE_TRUST": 1}
    run = project.run(*arguments, MAGICACHE_ON_MISS="error", **remote, check=False)
    assert not project.cache.exists() and not (project.folder / "remote").exists()
    return run.returncode, json.loads(run.stdout)


def test_a_pass_that_corrupts_only_backward_is_caught(project):
    code, result = compare(project, TRAINER, "--assert-equal")
    first, (eager, cold, warm) = result["first_difference"], (run["steps"] for run in result["runs"].values())
    assert (code, result["passed"], result["problems"]) == (1, False, [])
    assert (first["step"], first["metric"]) == (1, "grad_norm")
    assert first["values"]["cold"] > 100 * first["values"]["eager"]
    assert [step["loss"] for step in eager] == [step["loss"] for step in cold]
    assert cold == warm


def test_a_warm_run_that_compiled_fails_with_its_reason(project):
    code, result = compare(project, STAND_IN, argument="unsteady")
    assert (code, result["first_difference"]) == (1, None)
    assert result["problems"] == ["the warm run compiled Net: global GAIN: 2 → 3"]


def test_a_baseline_takes_the_place_of_eager_and_only_an_assertion_fails_on_a_difference(project):
    code, result = compare(project, STAND_IN, "--baseline", f"LOSS=2 {shlex.quote(sys.executable)} train.py")
    assert (code, list(result["runs"])) == (0, ["baseline", "cold", "warm"])
    assert list(result["first_difference"]["values"]) == ["cold", "baseline"]


@pytest.mark.parametrize(
    "script, cause",
    [
        ("print('step: 1 loss: 2.0'); raise SystemExit(3)", "the eager run failed with exit code 3"),
        ("print('epoch 1: 2.0')", "no steps were found"),
        ("print('step: 1 loss: 2,5')", "its loss '2,5' is not a plain number"),
        ("print('step: 1 loss: 2.0')", "magicache compiled nothing in the cold run"),
    ],
)
def test_a_run_that_proves_nothing_fails(cli, tmp_path, script, cause):
    assert cause in cli("compare", "--logs", tmp_path, "--", sys.executable, "-c", script, code=1).stdout
    assert script.split("'")[1] in (tmp_path / "eager.log").read_text()


@pytest.mark.parametrize(
    "option", [("--pattern", "(\\d+)"), ("--pattern", "("), ("--baseline", "'"), ("--plot", "curves.txt")]
)
def test_a_wrong_option_is_refused_before_any_run(cli, option):
    result = cli("compare", *option, "--", sys.executable, code=2)
    assert option[0] in result.stderr and "Running" not in result.stderr


@pytest.mark.parametrize(
    "line, rank",
    [
        ("step: 12  loss: 7.5  grad_norm: 1008.25", -1),
        (
            "[rank3]:[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: 12  \x1b[32mloss:  7.5000  "
            "\x1b[38;2;180;60;0mgrad_norm: 1008.2500  \x1b[36mmemory:  1.20GiB(1.50%)  \x1b[34mtps: 1,234\x1b[39m",
            3,
        ),
        ("[default1]:Step 12/100 | Loss=7.5, grad norm=1,008.25.\r", 1),
        ("{'loss': '7.5', 'grad_norm': 1.00825e3, 'step': 12}", -1),
        ("step=12 aux_loss=0.1 loss=tensor(7.5000, grad_fn=<Sum>) grad_norm=tensor(1008.25)", -1),
    ],
)
def test_steps_are_read_as_trainers_print_them(line, rank):
    assert read_steps(f"warming up\n{line}\n", None) == {Point(12, rank, 0): {"loss": 7.5, "grad_norm": 1008.25}}


def test_ranks_may_print_in_any_order_and_over_each_others_line_ends():
    steps = read_steps("step: 1 loss: 2\nstep: 1 loss: 3\n", None)
    assert len(steps) == 2
    assert steps == read_steps("step: 1 loss: 3\nstep: 1 loss: 2\n", None)
    assert steps == read_steps("step: 1 loss: 3step: 1 loss: 2\n", None)


def test_a_pattern_names_its_numbers_and_may_leave_out_the_step():
    pattern = re.compile(r"nll (?P<nll>\S+)")
    assert read_steps("nll 2\nnll 1\n", pattern) == {Point(1, -1, 0): {"nll": 2}, Point(2, -1, 0): {"nll": 1}}
    with pytest.raises(MagicacheError, match="'n/a' is not a plain number, in the line 'nll n/a'"):
        read_steps("nll n/a", pattern)


def outcome(kind):
    counters.add(models := {}, event := Event(kind, "Net"))
    return Outcome(0, 1.0, models["Net"], [event], False)


def runs(eager, cold, warm, warm_event="hit"):
    return [
        verdict.Run(
            name,
            outcome(kind),
            read_steps("\n".join(f"step: {n} loss: {loss}" for n, loss in enumerate(losses.split(), 1)), None),
        )
        for name, losses, kind in (("eager", eager, "error"), ("cold", cold, "graph_miss"), ("warm", warm, warm_event))
    ]


@pytest.mark.parametrize(
    "losses, first",
    [
        (("2 1", "2 1.0005", "2 1.0005"), None),
        (("2 1", "2 1", "2 1.0000001"), "step 2: loss is 1.0000001 warm, but 1.0 cold"),
        (("2 1", "2.1 1", "2.1 5"), "step 1: loss is 2.1 cold, but 2.0 eager"),
        (("2 inf", "2 1", "2 1"), "step 2: loss is 1.0 cold, but inf eager"),
    ],
)
def test_warm_must_be_exact_and_eager_close(losses, first):
    assert next(map(str, verdict.differences(runs(*losses), rtol=1e-3, atol=0)), None) == first


@pytest.mark.parametrize(
    "arguments, problem",
    [
        (("2 nan", "2 nan", "2 nan"), "step 2: loss is nan in the eager run"),
        (("2 1", "2 1", "2"), "the warm run has no loss for step 2, which the eager run has"),
        (("2", "2", "2", "graph_miss"), "the warm run compiled Net"),
        (("2", "2", "2", "error"), "the warm run loaded nothing from the cache"),
    ],
)
def test_equal_numbers_are_not_enough(arguments, problem):
    assert next(verdict.problems(runs(*arguments))) == problem


@pytest.mark.parametrize(
    "output",
    [
        "\r 25%|#| 1/4 [00:00<00:00]\r{'loss': '4.5', 'epoch': '0.1'}\n"
        "{'loss': 4.25, 'epoch': 0.2}\n{'train_loss': 4, 'epoch': 1}",
        "Epoch 0:   0%| | 0/1 [00:00<?]\rEpoch 0: 100%|#| 1/1 [00:01<00:00, 1.0it/s, v_num=0, train_loss=4.500]\r"
        "Epoch 1:   0%| | 0/1 [train_loss=4.500]\rEpoch 1: 100%|#| 1/1 [train_loss=4.500]\r"
        "Epoch 1: 100%|#| 1/1 [train_loss=4.250]",
        "step 1  12 ms/step 30 tokens  loss 4.5\nstep 2  11 ms/step 31 tokens  loss 4.25",
    ],
    ids=["Trainer", "Lightning", "ms/step"],
)
def test_the_logs_of_common_trainers_are_read(output):
    assert {point.step: values for point, values in read_steps(output, None).items()} == {
        1: {"loss": 4.5},
        2: {"loss": 4.25},
    }


def test_a_warm_run_that_traced_is_pointed_out():
    warm = verdict.Run("warm", outcome("graph_hit"), {})
    assert verdict.traced_when_warm([warm]).startswith("the warm run traced Net")


@pytest.mark.parametrize(
    ("line", "losses"),
    [
        ("step 5 z-loss 0.01 loss 1.5", [1.5]),
        ("step 5 aux loss 0.01 loss 1.5", [1.5]),
        ("step 5 | val/loss: 9.0 | train/loss: 1.5", [1.5]),
        ("step 5: val loss 9.0, train loss 1.5", [1.5]),
        ("step 5 | lm loss: 1.5 | loss scale: 4096", [1.5]),
        ("step 5 moe.loss=0.01", []),
        ("step 5 loss information saved", []),
        ("step 5 loss nanoseconds", []),
        ("{'loss': 1.5, 'z-loss': 0.1, 'epoch': 0.1}{'loss': 2.5, 'epoch': 0.2}", [1.5, 2.5]),
    ],
)
def test_another_metric_is_not_taken_for_the_loss(line, losses):
    assert [values["loss"] for values in read_steps(line, None).values()] == losses


def test_a_line_with_two_losses_of_equal_claim_asks_for_a_pattern():
    with pytest.raises(MagicacheError, match="more than one loss; choose with --pattern"):
        read_steps("step 5 policy loss 0.1 value loss 0.2", None)


def test_reading_a_trainers_log_takes_linear_time():
    seconds = []
    for lines in (1000, 16_000):
        began = time.process_time()
        assert len(read_steps("{'loss': 1.25, 'grad_norm': 0.5, 'epoch': 0.01}\n" * lines, None)) == lines
        seconds.append(time.process_time() - began)
    assert seconds[1] < 64 * seconds[0]
