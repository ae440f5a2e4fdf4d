import signal
import subprocess
import sys
from pathlib import Path

import pytest

from app.core.errors import Unavailable
from app.local.child import MAX_LOG_BYTES, Child
from tests.support.processes import descendants, eventually, survivors

STUBBORN = ["sh", "-c", "trap '' TERM; sleep 600 & echo ready; wait"]

PARENT = f"""
import signal
from app.local.child import Child, scratch_folder

with scratch_folder("ebbtide-test-") as folder:
    child = Child("stubborn", {STUBBORN}, folder)
    child.start()
    child.wait_until(child.log.read_text)
    child.signal_group(signal.SIGSTOP)
    print(folder, flush=True)
    signal.pause()
"""


def test_nothing_outlives_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        folder = Path(parent.stdout.readline().decode().strip())
        family = descendants(parent.pid)
        assert len(family) == 4  # The child, what it forked, its tether and the folder's.
        parent.kill()

    eventually(lambda: not survivors(family) and not folder.exists())


def test_a_child_that_will_not_stop_is_killed_with_what_it_forked(tmp_path):
    child = Child("stubborn", STUBBORN, tmp_path)
    child.start()
    child.wait_until(child.log.read_text)
    (forked,) = descendants(child.pid)

    child.stop(patience=0.1)

    assert child.exit_code == -signal.SIGKILL
    eventually(lambda: not survivors([forked]))


def test_a_failed_start_quotes_the_child(tmp_path):
    child = Child("broken", ["sh", "-c", "echo no such table; exit 1"], tmp_path)
    child.start()

    with pytest.raises(Unavailable, match="broken did not start: no such table"):
        child.wait_until(lambda: False)
    child.stop()


def test_a_long_log_is_set_aside(tmp_path):
    child = Child("chatty", ["head", "-c", str(MAX_LOG_BYTES + 1), "/dev/zero"], tmp_path)
    child.start()
    child.wait()
    child.kill()

    child.trim_log()

    older = (tmp_path / "chatty.log.1").stat()
    assert child.log.stat().st_size == 0
    assert (older.st_size, older.st_mode & 0o777) == (MAX_LOG_BYTES + 1, 0o600)
