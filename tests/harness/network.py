"""Test machines: network namespaces on a bridge of their own, cut off from everything else."""

import contextlib
import os
import shutil
import subprocess
import uuid


def _run(*command, stdin=None):
    subprocess.run(command, check=True, capture_output=True, input=stdin, text=True, timeout=20)


def unavailable():
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        return "needs root, iproute2 and nftables"
    try:
        with Network(1):
            return None
    except subprocess.CalledProcessError as error:
        return f"cannot make network namespaces: {error.stderr}"


class Network:
    def __init__(self, count):
        stem = f"safe-dist-{uuid.uuid4().hex[:6]}"
        self.switch, self.hosts = f"{stem}-switch", [f"{stem}-{i}" for i in range(count)]

    @staticmethod
    def address(index):
        return f"10.77.0.{index + 1}"

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        _run("ip", "netns", "add", self.switch)
        _run("ip", "-n", self.switch, "link", "add", "name", "br0", "up", "type", "bridge")
        for index, host in enumerate(self.hosts):
            _run("ip", "netns", "add", host)
            pair = ("type", "veth", "peer", "name", "eth0", "netns", host)
            _run("ip", "-n", self.switch, "link", "add", f"port{index}", *pair)
            _run("ip", "-n", self.switch, "link", "set", f"port{index}", "master", "br0", "up")
            _run("ip", "-n", host, "address", "add", f"{self.address(index)}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                _run("ip", "-n", host, "link", "set", device, "up")

    def __exit__(self, *_):
        for name in (*self.hosts, self.switch):
            with contextlib.suppress(subprocess.CalledProcessError):
                _run("ip", "netns", "delete", name)

    def drop(self, index, percent=100):
        """Loses that share of the packets to and from one host."""
        rule = f'"eth0" numgen random mod 100 <= {percent - 1} drop'
        rules = f"""table inet faults {{
            chain inbound {{ type filter hook input priority 0; iifname {rule}; }}
            chain outbound {{ type filter hook output priority 0; oifname {rule}; }}
        }}"""
        _run("ip", "netns", "exec", self.hosts[index], "nft", "-f", "-", stdin=rules)

    def heal(self, index):
        _run("ip", "netns", "exec", self.hosts[index], "nft", "flush", "ruleset")
