"""The real agent, watching only what each test controls."""

import os
import signal
import sys

import pytest

from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent needs Linux")

IDLE = {"status": "idle", "evidence": [], "interval": "50ms"}


@pytest.fixture
def gpu(tmp_path):
    """Sets what `nvidia-smi` does."""

    def behave(script):
        (tmp_path / "next").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "next").chmod(0o755)
        (tmp_path / "next").replace(tmp_path / "nvidia-smi")

    behave("echo 0")
    return behave


@pytest.fixture
def agent(guest, hub, gpu, tmp_path):
    (tmp_path / "token").write_text("first\n")
    flags = "--interval 50ms --cpu off --network off --terminals off --touch-file busy"
    flags += " --token-file token --executor-url http://10.0.0.7:8471"
    path = f"{tmp_path}:{os.environ['PATH']}"
    process = guest("agent", *flags.split(), EBBTIDE_URL=hub.url, EBBTIDE_VM="a/b", PATH=path)
    assert hub.wait("/report", count=2) == IDLE
    return process


def active(hub):
    return [body["evidence"] for body in hub.bodies("/report") if body["status"] == "active"]


def test_it_connects_at_start_and_after_a_suspend(agent, hub):
    greeting = {"executor_url": "http://10.0.0.7:8471"}
    assert hub.calls[0] == ("/v1/vms/a%2Fb/connect", greeting, "Bearer first", 200)
    assert active(hub) == [["agent started"]]
    before = len(hub.bodies("/connect"))

    agent.send_signal(signal.SIGSTOP)
    agent.send_signal(signal.SIGCONT)
    assert hub.wait("/connect", count=before + 1) == greeting


def test_activity_during_an_outage_is_reported_after_it(agent, hub, tmp_path):
    hub.answer("report", 503)
    hub.wait("/report", 503)
    (tmp_path / "busy").touch()
    hub.wait("/report", 503, count=len(hub.bodies("/report", 503)) + 5)

    hub.answer("report", 200)
    eventually(lambda: ["file touched: busy"] in active(hub))
    eventually(lambda: hub.calls[-1].body == IDLE)


def test_unreadable_evidence_is_never_idle_and_hides_no_activity(agent, hub, gpu, tmp_path):
    gpu("echo >> looks; exit 9")
    eventually((tmp_path / "looks").exists)
    before = len(hub.bodies("/report"))
    eventually(lambda: len((tmp_path / "looks").read_text()) > 4)
    assert len(hub.bodies("/report")) == before

    (tmp_path / "busy").touch()
    assert hub.wait("/report", count=before + 1)["evidence"] == ["file touched: busy"]
    gpu("echo 0; echo 80")
    eventually(lambda: ["gpu: 80%", "gpu could not be read for a while"] in active(hub))


def test_a_new_token_is_picked_up(agent, hub, tmp_path):
    (tmp_path / "token").write_text("second")
    eventually(lambda: hub.calls[-1].authorization == "Bearer second")


def test_it_exits_when_its_vm_is_recycled(agent, hub, tmp_path):
    hub.answer("report", 410)
    assert agent.wait(30) == 0
    assert "recycled VM a/b" in (tmp_path / "log").read_text()
