"""Have a frame traced or compiled although it may be stored, because the program asks torch for just that."""

from __future__ import annotations

from collections.abc import Mapping

from magicache.errors import warn_once
from magicache.policy import Policy
from magicache.torch_compat import demands


def applied(policy: Policy, options: Mapping[str, object]) -> tuple[Policy, str]:
    """The policy for the next frame, and why that frame must not use the store, if it must not.

    Logs yield to a setting that forbids the work: a server does not fail or stall because its fleet sets TORCH_TRACE.
    """
    to_compile, to_trace = demands.logs_of_a_compile(options), demands.logs_of_a_trace()
    if unmet := (not policy.may_compile and to_compile) or (not policy.may_trace and to_trace):
        warn_once(f"{unmet}, but {policy.on_miss}, so there is none for what is loaded")
    refusal = demands.of_a_compile(options) or (to_compile if policy.may_compile else "")
    why = demands.of_a_trace() or (to_trace if policy.may_trace else "")
    return policy.tracing(why) if why else policy, refusal
