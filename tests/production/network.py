"""Hosts in network namespaces. Each has one link to the stores and another to the executors.

Their addresses come from the range kept for benchmarks, and they have no route to anywhere else.
"""

import random
import subprocess
from contextlib import ExitStack

import pytest

from tests.production.services import program

STORES, EXECUTORS = 18, 19


class Network(ExitStack):
    def __init__(self, hosts):
        super().__init__()
        self.ip = program("ip")
        routes = subprocess.check_output([self.ip, "-4", "route"], text=True)
        free = [n for n in range(256) if all(f"198.{net}.{n}." not in routes for net in (18, 19))]
        self._number = random.choice(free)
        self.hosts = range(2, hosts + 2)

    def address(self, net, host=1):
        """Host 1 is this machine."""
        return f"198.{net}.{self._number}.{host}"

    def namespace(self, host):
        return f"ebbtide-{self._number}-{host}"

    def build(self):
        try:
            for host in self.hosts:
                self._make(f"netns add {self.namespace(host)}", f"netns del {self.namespace(host)}")
            for net in (STORES, EXECUTORS):
                self._wire(net)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")

    def set_link(self, net, host, state):
        self._run(f"link set {self._link(net, host)} {state}")

    def _wire(self, net):
        bridge = self._link(net, 1)
        self._make(f"link add {bridge} up type bridge", f"link del {bridge}")
        self._run(f"address add {self.address(net)}/24 dev {bridge}")
        for host in self.hosts:
            link, inside = self._link(net, host), self.namespace(host)
            peer = f"peer name eth{net} netns {inside}"
            self._make(f"link add {link} up master {bridge} type veth {peer}", f"link del {link}")
            self._run(f"-n {inside} address add {self.address(net, host)}/24 dev eth{net}")
            self._run(f"-n {inside} link set eth{net} up")

    def _link(self, net, host):
        return f"ebb{net}-{self._number}-{host}"

    def _make(self, command, undo):
        self._run(command)
        self.callback(self._run, undo)

    def _run(self, command):
        subprocess.run([self.ip, *command.split()], check=True, capture_output=True, text=True)
