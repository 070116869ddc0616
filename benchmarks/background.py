"""A server's requests while MAGICACHE_ON_MISS=background compiles its model, against the same requests in eager."""

import json
import statistics
import sys
import time

from benchmarks.harness import Bar, Result, child

BATCHES = (1, 16)
EAGER_SECONDS, PAUSE = 10, 0.02


def main(folder, everything):
    result = Result()
    for batch in BATCHES:
        case = f"llama, 12 layers, batch {batch}"
        times = child("background", batch, folder=folder / str(batch), MAGICACHE_ON_MISS="background")
        eager, (first, *during, loading) = times["eager"], times["ours"]
        figures = {"eager, median": statistics.median(eager), "eager, slowest": max(eager), "the miss": first}
        figures |= {"compiling, median": statistics.median(during), "compiling, slowest": max(during)}
        figures |= {"the load": loading, "until the load": times["seconds"]}
        result.rows += [{"case": case, "tool": name, "seconds": seconds} for name, seconds in figures.items()]
        result.bars.append(Bar(f"{case}: slowest request, over eager's", max(first, *during) / max(eager), 2))
    return result


def measure(batch):
    import torch

    import magicache
    from benchmarks import models

    def serve(call, is_over):
        times = []
        while not is_over():
            started = time.perf_counter()
            call(tokens)
            times.append(time.perf_counter() - started)
            time.sleep(PAUSE)
        return times

    torch.set_grad_enabled(False)
    model, (tokens,) = models.build("llama", 12)
    model(tokens := tokens.repeat(int(batch), 1))
    began = time.monotonic() + EAGER_SECONDS
    eager = serve(model, lambda: time.monotonic() > began)
    ours = serve(magicache.compile(model, aot=True), lambda: magicache.stats()["hits"] or magicache.stats()["errors"])
    assert magicache.stats()["hits"]
    print(json.dumps({"eager": eager, "ours": ours, "seconds": time.monotonic() - began}))


if __name__ == "__main__":
    measure(*sys.argv[1:])
