"""How a command ends. Scripts rely on these codes, so they never change meaning."""

from enum import IntEnum
from typing import Any

from app.core.errors import Refusal


class Exit(IntEnum):
    OK = 0
    REFUSED = 1
    USAGE = 2
    NOT_FOUND = 3
    DENIED = 4
    UNAVAILABLE = 5
    BAD_NEWS = 6
    """The command worked, and what it waited for or checked did not."""


class Failure(Refusal):
    def __init__(self, message: str, code: Exit = Exit.REFUSED, problem: Any = None) -> None:
        """`problem` is the hub's problem document, if the refusal was its own."""
        super().__init__(message)
        self.code, self.problem = code, problem or {}
