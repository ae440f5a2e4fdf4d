"""How large a body each route takes, and reading one within that, in time and in turn."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from app.core.concurrency.capacity import Capacity, Overloaded
from app.core.large_json import MAX_ITEM_BYTES, MAX_ITEM_VALUES, holds_more_than

KIB, MIB = 2**10, 2**20
MAX_BODY_BYTES = 32 * MIB
SMALL_BYTES = 16 * KIB
"""A body up to this size never waits for its turn."""
LONGEST_STALL_SECONDS = 10.0

_SLOWEST_BYTES_A_SECOND = 32 * KIB


@dataclass(frozen=True)
class Limit:
    size: int
    values: int = 10_000
    in_pieces: bool = False
    """The route parses it a piece at a time, and `values` is for each piece."""

    def check_size(self, size: int) -> None:
        if size > self.size:
            most = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // KIB} KiB"
            raise HTTPException(413, f"the body is over this call's limit of {most}")

    def check_values(self, body: bytes) -> None:
        if not self.in_pieces and holds_more_than(body, self.values):
            most = f"{self.values:,} JSON keys and values"
            raise HTTPException(413, f"the body is over this call's limit of {most}")

    def memory(self, size: int) -> int:
        """About the most that serving such a body takes: its copies, and what it is parsed into."""
        return 5 * size + 90 * min(size // 2, self.values)


FORM = Limit(MIB, MAX_ITEM_VALUES)
USUAL = Limit(256 * KIB)
# Each has room for the largest fields that its route takes, with every character escaped.
BY_ROUTE = {
    name: limit
    for limit, names in {
        FORM: "taskflow_activity taskflow_activity_by_path",
        Limit(2 * MIB): "put_vm amend_vm",
        Limit(4 * MIB, 50_000): "put_provider put_target put_policy put_channel",
        Limit(4 * MIB, 150_000): "put_agent",
        Limit(8 * MIB, 50_000): "many_signals",
        Limit(8 * MIB, 600_000): "complete",
        Limit(8 * MIB): "add_output",
        Limit(16 * MIB, 600_000): "many_reports",
        Limit(MAX_ITEM_BYTES, MAX_ITEM_VALUES): "submit_task",
        Limit(MAX_BODY_BYTES, MAX_ITEM_VALUES, in_pieces=True): "submit_tasks import_vms",
        Limit(MAX_BODY_BYTES, 1_000_000): "apply",
    }.items()
    for name in names.split()
}


class Upload:
    """One request's body. It counts as a stranger's form until its route says otherwise."""

    def __init__(
        self, receive: Receive, declared: int, memory: Capacity, held: AsyncExitStack
    ) -> None:
        self.limit, self.memory, self.declared = FORM, memory, declared
        self._receive, self._held = receive, held
        self._size, self._waited, self._is_whole = 0, 0.0, False

    async def receive(self) -> Message:
        """Refuses with HTTPException: FastAPI would hide the cause of any other error."""
        if self._is_whole:  # A stream waits here to hear that its reader has left.
            return await self._receive()
        self.limit.check_size(self.declared)
        message = await self._next_in_time()
        self._is_whole = not message.get("more_body")
        was_small = self._size <= SMALL_BYTES
        self._size += len(message.get("body", b""))
        self.limit.check_size(self._size)
        if was_small and self._size > SMALL_BYTES:
            whole = (self.declared or self.limit.size) if message["more_body"] else self._size
            try:
                self.memory.refuse_if_backed_up()
                await self._held.enter_async_context(self.memory.take(self.limit.memory(whole)))
            except Overloaded as refusal:
                raise HTTPException(refusal.status, str(refusal)) from refusal
        return message

    async def _next_in_time(self) -> Message:
        clock = asyncio.get_running_loop().time
        began, behind = clock(), max(0, self._waited - self._size / _SLOWEST_BYTES_A_SECOND)
        try:
            async with asyncio.timeout(LONGEST_STALL_SECONDS - behind):
                return await self._receive()
        except TimeoutError:
            why = "the body stopped arriving, or came too slowly"
            raise HTTPException(408, why, {"Connection": "close"}) from None
        finally:
            self._waited += clock() - began
