"""Concurrent callers with the same arguments share one run of a coroutine function."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


@dataclass(slots=True)
class _Run(Generic[Result]):
    task: asyncio.Task[Result]
    callers: int = 0


class Shared(Generic[*Arguments, Result]):
    """A run is cancelled when its last caller leaves.

    A true result stands for `keep` seconds, if it took at least `if_took` to get.
    """

    def __init__(
        self,
        function: Callable[[*Arguments], Coroutine[Any, Any, Result]],
        keep: float = 0,
        if_took: float = 0,
    ) -> None:
        self._function, self._keep, self._if_took = function, keep, if_took
        self._runs: dict[Hashable, _Run[Result]] = {}
        self._kept: dict[Hashable, Result] = {}

    async def __call__(self, *arguments: *Arguments) -> Result:
        if arguments in self._kept:
            return self._kept[arguments]
        run = self._runs.get(arguments)
        if run is None or run.task.done():
            run = self._runs[arguments] = _Run(asyncio.create_task(self._run(*arguments)))
        run.callers += 1
        try:
            return await asyncio.shield(run.task)
        finally:
            run.callers -= 1
            if not run.callers:
                run.task.cancel()
                if self._runs.get(arguments) is run:
                    del self._runs[arguments]

    async def _run(self, *arguments: *Arguments) -> Result:
        began = time.monotonic()
        result = await self._function(*arguments)
        if result and self._keep and time.monotonic() - began >= self._if_took:
            self._kept[arguments] = result
            asyncio.get_running_loop().call_later(self._keep, self._kept.pop, arguments, None)
        return result
