"""Packs this package as guest.pyz. The same source always gives the same bytes."""

from __future__ import annotations

import functools
import io
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parent


@functools.cache
def build() -> bytes:
    files = {"__main__.py": (_PACKAGE / "__main__.py").read_bytes(), "app/__init__.py": b""}
    for path in sorted(_PACKAGE.rglob("*.py")):
        files[f"app/guest/{path.relative_to(_PACKAGE).as_posix()}"] = path.read_bytes()
    bundle = io.BytesIO()
    bundle.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(bundle, "w") as archive:
        for name, source in files.items():
            archive.writestr(zipfile.ZipInfo(name), source)  # Stored: zlib is optional in Python.
    return bundle.getvalue()
