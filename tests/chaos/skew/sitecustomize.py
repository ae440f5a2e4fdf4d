"""Shifts this Python's wall clock by the seconds in the file $CHAOS_SKEW, as they change."""

import ctypes
import gc
import mmap
import os
import struct
import time
from datetime import UTC, datetime

_skew = mmap.mmap(os.open(os.environ["CHAOS_SKEW"], os.O_RDONLY), 8, access=mmap.ACCESS_READ)
_true_time = time.time

time.time = lambda: _true_time() + struct.unpack("d", _skew)[0]
time.time_ns = lambda: int(time.time() * 1e9)

# `datetime` reads the clock in C. A subclass would upset type checks, so the type itself changes.
(_methods,) = gc.get_referents(vars(datetime))
_methods["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
_methods["utcnow"] = classmethod(lambda cls: cls.now(UTC).replace(tzinfo=None))
ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))
