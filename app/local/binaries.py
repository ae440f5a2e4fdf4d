"""PostgreSQL and Valkey from conda-forge, installed once into a cache and then used offline."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from app.core.errors import Unavailable

POSTGRES_MAJOR = 18
"""For new data. Existing data keeps the version that made it."""


def cache_folder() -> Path:
    if named := os.environ.get("EBBTIDE_CACHE_DIR"):
        return Path(named).absolute()
    if os.geteuid() == 0:  # The servers run as `nobody`, who cannot enter root's home.
        return Path("/var/cache/ebbtide")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebbtide")


def binaries(major: int = POSTGRES_MAJOR) -> Path:
    """The folder of programs for this major version of PostgreSQL, downloaded if need be."""
    prefix = cache_folder() / f"postgresql-{major}-valkey-9"
    if not (prefix / "complete").exists():
        # Its own process: it needs a umask, and its threads and memory should not stay with ours.
        install = [sys.executable, "-P", "-m", __name__, str(prefix), str(major)]
        result = subprocess.run(install, stdout=subprocess.PIPE, text=True, umask=0o022)
        if result.returncode:
            raise Unavailable(
                f"cannot install PostgreSQL and Valkey from conda-forge into {prefix.parent}: "
                f"{' '.join(result.stdout.split())}. Check the network, set EBBTIDE_CACHE_DIR, "
                "or set EBBTIDE_DATABASE_URL and EBBTIDE_REDIS_URL to servers of your own"
            )
    return prefix / "bin"


def _install_once(prefix: Path, major: int) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / "complete").exists():
            return
        print(f"Downloading PostgreSQL {major} and Valkey, once (about 50 MB)", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
            asyncio.run(_download(prefix, major, Path(downloads)))
        (prefix / "complete").touch()


async def _download(prefix: Path, major: int, downloads: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {major}.*", "valkey-server 9.*"],
        gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=True)


if __name__ == "__main__":
    try:
        _install_once(Path(sys.argv[1]), int(sys.argv[2]))
    except (Exception, KeyboardInterrupt) as error:  # Rattler's errors share no base class.
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
