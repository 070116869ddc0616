"""The stances `eager_then_compile` and `aot_eager_then_compile`, for a frame that is not stored."""

from __future__ import annotations

from torch._dynamo import eval_frame

from magicache.torch_compat import frame_hook
from magicache.torch_compat.protocols import DynamosState, Frame


def delayed(frame: Frame, dynamos_state: DynamosState, may_trace: bool) -> frame_hook.Answer | None:
    """Return the answer that the stance gives to a frame's first call.

    At a later call return None, and tell Dynamo which sizes varied.
    """
    if not (stance := frame_hook.delaying_stance()):
        return None
    examples = eval_frame._get_or_add_example_inputs(frame)
    if len(examples) > 1:
        dynamism = eval_frame.track_dynamism_across_examples(examples)
        eval_frame.code_context.get_context(frame.f_code)["dynamism"] = dynamism
        return None
    if stance == "aot_eager_then_compile" and may_trace:
        return eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn("aot_eager"))(frame, *dynamos_state)
    return frame_hook.skip_once(under_it_too=False)
