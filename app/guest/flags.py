"""Argument types whose errors say what to write."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from app.guest import hub

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, None: 1}


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)(ms|s|m|h)?", text)
    value = float(match[1]) * _SECONDS[match[2]] if match else 0
    if not 0.01 <= value <= 3600:
        raise ArgumentTypeError(f"{text!r} is not between 10ms and 1h: write 500ms, 30s or 2m")
    return value


def whole(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number


def threshold(text: str) -> float | None:
    if text == "off":
        return None
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and float(text)):
        raise ArgumentTypeError(f"{text!r} is neither a number above 0 nor off")
    return float(text)


def url(text: str) -> str:
    if not hub.is_http_url(text):
        raise ArgumentTypeError("write a URL such as https://host or http://host:port")
    return text
