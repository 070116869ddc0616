"""torchtitan's own `main`, on a CPU. Only what assumes a GPU is replaced: torchrun tests/trainers/titan.py FLAGS..."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention.flex_attention import AuxOutput

COMMON = """--training.steps 4 --training.seq_len 128 --training.local_batch_size 1 --training.disable_cuda_graphs
--debug.seed 1 --parallelism.spmd_backend partial_dtensor --metrics.log_freq 1
--training.mixed_precision_param float32"""
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled", "GLOO_SOCKET_IFNAME": "lo"}


def write_assets(folder):
    """The tokenizer and the text that the debug models read from the working folder."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    texts = [" ".join(f"w{(row * 7 + word * word) % 97}" for word in range(200)) for row in range(200)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False))
    for name in ("tokenizer", "c4_test"):
        Path(folder, "tests/assets", name).mkdir(parents=True, exist_ok=True)
    assets = Path(folder, "tests/assets")
    tokenizer.save(str(assets / "tokenizer/tokenizer.json"))
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (assets / "c4_test/data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def dense_attention(q, k, v, *, block_mask, scale=None, enable_gqa=False, return_aux=None, **unused):
    """FlexAttention has no backward on a CPU."""
    batch, rows, columns = (torch.arange(size) for size in (q.shape[0], q.shape[2], k.shape[2]))
    mask = block_mask.mask_mod(batch[:, None, None, None], 0, rows[None, None, :, None], columns[None, None, None, :])
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return output if return_aux is None else (output, AuxOutput())


def main():
    if os.environ.get("TITAN_EAGER"):  # before the imports, which compile `create_block_mask`
        torch.compile = lambda function, **keywords: function
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.tools import utils

    cpu = mock.MagicMock(**{"current_device.return_value": 0, "get_device_name.return_value": "cpu"})
    cpu.get_device_properties.return_value.total_memory = 1 << 34
    cpu.memory_stats.return_value = {}
    utils.device_type, utils.device_module, utils.get_local_device = "cpu", cpu, lambda *args: torch.device("cpu")
    from torchtitan import train, trainer
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexAttention

    distributed.set_pg_timeouts = lambda *args, **kwargs: None
    FlexAttention._compiled_flex_attn = dense_attention
    divide, train_step, seconds = FSDPModule.set_gradient_divide_factor, trainer.Trainer.train_step, []

    def divide_after_the_sum(module, factor):  # gloo has no PREMUL_SUM
        divide(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    def timed_step(*args, **kwargs):
        began = time.perf_counter()
        train_step(*args, **kwargs)
        seconds.append(time.perf_counter() - began)

    FSDPModule.set_gradient_divide_factor, trainer.Trainer.train_step = divide_after_the_sum, timed_step
    train.main()
    counters = torch._dynamo.utils.counters
    facts = {"rank": int(os.environ["RANK"]), "traced": counters["stats"]["calls_captured"], "first_step": seconds[0]}
    sys.stdout.write(f"\nREPORT {json.dumps(facts | {'graphs': counters['stats']['unique_graphs']})}\n")


if __name__ == "__main__":
    main()
