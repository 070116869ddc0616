"""Say what to do about each cause of a miss."""

import re

from magicache.explain.reasons import Code, Reason

MIN_REPEATED_BLOCKS, SLOW_SECONDS = 4, 20.0
_BOTH_KEPT = "Each case is compiled once and then kept beside the other, so going back is a hit."
_BY_CAUSE = {
    "new": "Nothing: this is its first compile in this store. If an earlier run should have stored it, "
    "`magicache doctor` shows which folder and remote are in use.",
    "code": f"Nothing, if the edit is meant. {_BOTH_KEPT}",
    "value": "The value is a constant in the compiled code, so each new one compiles once. "
    "If it differs at every start, pass it as a tensor or keep it out of the compiled function.",
    "structure": f"Nothing, if the model is meant to differ; else build it the same way at each start. {_BOTH_KEPT}",
    "shape": f"Nothing, if there are only a few shapes. {_BOTH_KEPT}",
    "tensor": f"Nothing, if both are meant; else convert the tensor before the call. {_BOTH_KEPT}",
    "placements": "Nothing, if the new layout is meant: other placements need other collectives, "
    "so the old code would have given wrong numbers.",
    "ranks": "A frame with a collective or a DTensor is compiled once for each world size and layout of groups.",
    "state": f"Call it under the same grad mode, autocast and defaults at each start, or warm up each. {_BOTH_KEPT}",
    "aliasing": "Compiled code depends on which arguments are one object or share memory. "
    "Pass them the same way at each call, or clone one.",
    "software": "Compiled code belongs to one build of torch, Python and magicache. "
    "Once no job uses an old torch, `magicache prune --torch VERSION` frees its space.",
    "machine": "Kernels are built for one kind of machine. Warm the cache once on each kind, "
    "or set MAGICACHE_CPU=x86-64-v3 and the same OMP_NUM_THREADS on all.",
    "config": f"Nothing, if the setting is meant; else set it the same way at each start. {_BOTH_KEPT}",
    "damaged": "The compile has replaced it. `magicache verify --repair` checks the rest of the store.",
    "graph": "Nothing, if it happens once: the graph was evicted, or it depends on something read while tracing. "
    "`magicache stats` shows how full the store is.",
    "refresh": "Unset MAGICACHE_MODE to load what is stored.",
}
_DYNAMIC = "If the size varies, make it dynamic from the first call, so that one variant serves all sizes: "
_SPECIALIZED = (
    "Some op or branch needs this size as a number, so each size compiles once. "
    "TORCH_LOGS=dynamic shows the line; or pad the input to one of a few sizes."
)
_PAST_LIMIT = (
    "Keep what is named above from differing between calls, or raise recompile_limit. "
    "A number can be passed as a tensor, and a size be made dynamic."
)
_HELD = (
    "A tensor that a module holds, such as a KV cache or a mask, has a fixed size in the compiled code, whatever is "
    "declared dynamic. Allocate it for the longest sequence that you serve, or round its length up to one of a few "
    "values and warm up each."
)
_HOTSWAP = (
    "To serve them all with one graph, call enable_lora_hotswap(target_rank=LARGEST) of diffusers, or "
    "prepare_model_for_compiled_hotswap of peft, before compiling, and swap adapters in place."
)
# By the attribute of a peft layer that has changed.
_ABOUT_ADAPTERS = {
    r"\.lora_[AB]\..*weight$": f"This LoRA adapter has another rank, which needs another graph. {_HOTSWAP}",
    r"\.scaling\[": f"This LoRA adapter has another alpha or scale, which is a constant in the graph. {_HOTSWAP}",
    r"active_adapter|\.lora_[AB]$": "The name of a LoRA adapter is part of the traced code, though the compiled graph "
    "is reused. Load each adapter under one and the same adapter_name.",
}
_TRACED = (
    "It runs correctly and its compiled graph is reused, but each start pays for tracing. "
    "To store it whole, move what is named above out of the compiled function."
)
_COMPILED = "It runs correctly, but each start pays for compiling until what is named above is changed."
_REFUSED = "To store it, run once with MAGICACHE_ON_MISS=compile."


def advice(reason: Reason, fallback: Reason | None, is_refused: bool) -> str:
    """Return what the user can do about a miss. `fallback` is the reason why its frame is not stored whole, if any."""
    if fallback and fallback.code in (Code.NEVER_HITS, Code.HITS_LATE):
        return "Set what is named above before the first call, to the same value at each start."
    if fallback and fallback.code is Code.PAST_LIMIT:
        return _PAST_LIMIT
    if reason.code is Code.AOT_OFF:
        return "Set MAGI_COMPILE_AOT=1."
    if fallback or reason.cause == "bypass":
        is_traced = fallback and fallback.code is not Code.COMPILED_EACH_START and reason.cause != "bypass"
        return _TRACED if is_traced else _COMPILED
    text = _HELD if reason.code is Code.HELD_SIZE else _BY_CAUSE.get(reason.cause, "")
    name = reason.fields.get("name", "")
    text = next((words for pattern, words in _ABOUT_ADAPTERS.items() if re.search(pattern, name)), text)
    if reason.code is Code.ARGUMENT_SIZE and "dims" in reason.fields:
        text = f"{_DYNAMIC}dynamic_arg_dims={reason.fields['dims']} in magicache.compile."
    elif reason.code in (Code.ARGUMENT_SIZE, Code.VARYING_SIZE):
        text = f"{_DYNAMIC}dynamic=True in the call of compile."
    elif reason.code is Code.SPECIALIZED_SIZE:
        text = _SPECIALIZED
    if is_refused:
        return _REFUSED if text.startswith("Nothing") else f"{_REFUSED} {text}".strip()
    return text


def about_blocks(repeated_blocks: int, seconds: float) -> str:
    """Return the advice to use `split_blocks` if a whole graph compiled slowly and has repeated blocks, or else ""."""
    if repeated_blocks < MIN_REPEATED_BLOCKS or seconds < SLOW_SECONDS:
        return ""
    return (
        f"Its graph has {repeated_blocks} repeated blocks. With split_blocks=True, or MAGICACHE_SPLIT_BLOCKS=1, "
        "equal blocks are compiled once; that may change rounding."
    )
