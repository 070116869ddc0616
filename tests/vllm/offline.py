"""Start vLLM on a tiny Qwen3, and run three steps of its engine: python -m tests.vllm.offline [stock]"""

import ctypes
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "max_position_embeddings": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}


def note(text):
    """Put a line into the double's trace."""
    ctypes.CDLL(None).cuda_double_note(text.encode(), None)


def main(is_stock):
    Path("qwen").mkdir(exist_ok=True)
    Path("qwen/config.json").write_text(json.dumps(MODEL))
    engine = LLM(
        "qwen",
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=64 << 20,
        kernel_config={"enable_flashinfer_autotune": False, "enable_jit_warmup": False},
        compilation_config={"cudagraph_capture_sizes": [1, 2]} | ({"mode": 1} if is_stock else {}),
    ).llm_engine
    engine.add_request("0", {"prompt_token_ids": [1, 2, 3]}, SamplingParams(temperature=0, detokenize=False))
    note("steps")
    for _ in range(3):  # under the double no token is ever sampled, so `generate` would not end
        engine.step()
    note("end")


if __name__ == "__main__":
    main("stock" in sys.argv)
