"""A turn that its holder loses by being slow, so that it holds up nobody for long."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack


def limited_turn(
    seconds: float, pass_on: Callable[[], object], if_slow: Callable[[], object] = lambda: None
) -> ExitStack:
    """Calls `pass_on` once: as the result is closed, or after `seconds` if that is sooner."""

    def time_is_up() -> None:
        turn.close()
        if_slow()

    turn = ExitStack()
    turn.callback(pass_on)
    turn.callback(asyncio.get_running_loop().call_later(seconds, time_is_up).cancel)
    return turn
