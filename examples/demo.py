"""Run distilgpt2 in a cold process and then in a warm one, and compare both with eager."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time

MODEL = "distilbert/distilgpt2"
TOLERANCE = 0.001
PROMPT = "The quickest way to start a compiled model is"


def load(pretrained):
    import torch
    import transformers

    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao if it is there, which warns
        logging.getLogger(name).setLevel(logging.ERROR)
    if pretrained:
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval(), tokens
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).eval(), torch.randint(50_000, (1, 10))


def first_result(pretrained):
    import torch

    model, tokens = load(pretrained)
    with torch.no_grad():
        eager = model(tokens).logits
        started = time.perf_counter()
        import magicache

        logits = magicache.compile(model)(tokens).logits
        seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "difference": (logits - eager).abs().max().item(), **magicache.stats()}))


def is_available():
    try:
        load(pretrained=True)
    except Exception as error:  # the hub's clients have many ways to say that there is no network
        print(f"Could not download {MODEL} ({type(error).__name__}), so this uses its shape with random weights.")
        return False
    return True


def main():
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    weights = "pretrained" if is_available() else "random"
    print(f"{MODEL}, {weights} weights: seconds from the loaded model to its first result", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for run in ("cold", "warm"):
            settings = {name: value for name, value in os.environ.items() if not name.startswith("MAGICACHE_")}
            settings |= {"MAGI_COMPILE_AOT": "1", "MAGICACHE_DIR": f"{scratch}/store", "HF_HUB_OFFLINE": "1"}
            settings["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/torch-{run}"  # empty both times, as on a new machine
            output = subprocess.check_output([sys.executable, __file__, weights], env=settings, text=True)
            facts = json.loads(output.splitlines()[-1])
            print(
                f"  {run} process: {facts['seconds']:6.2f} s  {facts['misses']} compiled, {facts['hits']} loaded;"
                f" largest difference from eager {facts['difference']:.1e}",
                flush=True,
            )
            if not facts["difference"] <= TOLERANCE:
                sys.exit(f"The {run} result differs from eager's by more than {TOLERANCE}.")
            if run == "warm" and (facts["misses"] or not facts["hits"]):
                sys.exit("The warm process did not load the model from the cache.")


if __name__ == "__main__":
    first_result(sys.argv[1] == "pretrained") if sys.argv[1:] else main()
