"""Which hot path a launch takes when its queue sees it again.

Each is a callable that takes the new arguments, and returns None if they, or the state of the
memory, need the general path after all.
"""

from __future__ import annotations

from hetmem._runtime import checking
from hetmem._runtime.job import Turn
from hetmem._runtime.launch import Launch
from hetmem._runtime.replay import Replay
from hetmem._runtime.rerun import Rerun

Repeat = Replay | Rerun


def repeat_of(launch: Launch, turn: Turn) -> Repeat | None:
    """The hot path for a launch that has just been issued, if it can have one."""
    plan, arguments = launch.plan, launch.arguments
    if plan is None or checking.ENABLED or len(launch.movable) < len(arguments):
        return None
    if all(argument.operand.storage is None for argument in arguments.values()) and arguments:
        untracked = not any(argument.operand.tracked for argument in arguments.values())
        return Rerun(launch, turn) if untracked and not launch.refusals else None
    pipeline = plan.pipeline(launch.choice)
    prepared = pipeline.prepared
    if pipeline.passes or prepared is None or prepared.placed is not launch.placed:
        return None
    if len(launch.tenants) < len(arguments) or any(t.rent and t.is_guess for t in launch.tenants):
        return None
    if len(prepared.bound) > 1:
        return None
    return Replay(launch, turn, prepared.launcher, prepared.bound[0])
