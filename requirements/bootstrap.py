"""Makes .venv with the pinned uv in it, using nothing but the standard library."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Ebbtide needs Python 3.11 or newer: name one, as in `make demo PYTHON=python3.12`")

import hashlib
import importlib.util
import subprocess
import sysconfig
import urllib.request
import venv
from pathlib import Path

VENV = Path(".venv")
PIP_URL = (
    "https://files.pythonhosted.org/packages/b7/3f/"
    "945ef7ab14dc4f9d7f40288d2df998d1837ee0888ec3659c813487572faa/pip-25.2-py3-none-any.whl"
)
PIP_SHA256 = "6d67a2b4e7f14d8b31b8b52648866fa717f45a1eb70e83002f4331d07e953717"


def pip_wheel() -> Path:
    """Python's own if it has one. Debian's has none until python3-venv is installed."""
    ensurepip = importlib.util.find_spec("ensurepip")
    if ensurepip and ensurepip.origin:
        bundled = Path(ensurepip.origin).with_name("_bundled")
        for wheel in Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled).glob("pip-*.whl"):
            return wheel
    try:
        content = urllib.request.urlopen(PIP_URL, timeout=60).read()
    except OSError as error:
        sys.exit(f"Cannot download pip ({error}): check the network, and run make again")
    if hashlib.sha256(content).hexdigest() != PIP_SHA256:
        sys.exit(f"{PIP_URL} does not have the pinned hash")
    wheel = VENV / "pip.whl"
    wheel.write_bytes(content)
    return wheel


print("Creating .venv", flush=True)
if not (VENV / "bin/python").exists():
    venv.create(VENV, symlinks=True)
install = ["install", "--quiet", "--disable-pip-version-check", "-r", "requirements/uv.txt"]
sys.exit(subprocess.call([VENV / "bin/python", pip_wheel() / "pip", *install]))
