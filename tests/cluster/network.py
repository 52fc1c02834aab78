"""Two hosts in network namespaces, as awkward as real ones.

=========  ==============  ==============  ==============================================
Interface  a               b
=========  ==============  ==============  ==============================================
dead0      10.88.0.1       10.88.0.2       looks like a shared network, and leads nowhere
eth0       10.77.0.1       10.77.0.2
eth1       fd77::1         fd77::2
docker0    172.17.0.1      172.17.0.1      leads nowhere
=========  ==============  ==============  ==============================================

Each host's own name resolves to 127.0.1.1. There is no route to anything else.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import uuid

from aiompi._util import syscalls

LIMIT = 30
NUMBERS = {"a": 1, "b": 2}
# The mounts are private: `ip netns exec` gives each command its own.
ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, timeout=LIMIT, **options)


class Network:
    def __init__(self, folder):
        self.folder = folder
        mark = uuid.uuid4().hex[:8]
        self.namespaces = {host: f"aiompi-{mark}-{host}" for host in NUMBERS}
        self.made = []
        self.daemons = []

    def build(self):
        for host, namespace in self.namespaces.items():
            run("ip", "netns", "add", namespace)
            self.made.append(namespace)
            self.ip(host, *(f"link add {x}0 type veth peer {x}-end" for x in ("dead", "docker")))
            names = [
                f"127.0.1.1 {x}" if x == host else f"10.77.0.{n} {x}" for x, n in NUMBERS.items()
            ]
            (self.folder / f"hosts-{host}").write_text(
                "\n".join(["127.0.0.1 localhost", *names, ""])
            )
        far = self.namespaces["b"]
        self.ip("a", *(f"link add {x} type veth peer {x} netns {far}" for x in ("eth0", "eth1")))
        links = ("lo", "dead0", "dead-end", "docker0", "docker-end", "eth0", "eth1")
        for host, number in NUMBERS.items():
            self.ip(
                host,
                f"address add 10.88.0.{number}/24 dev dead0",
                f"address add 10.77.0.{number}/24 dev eth0",
                f"address add fd77::{number}/64 dev eth1 nodad",
                "address add 172.17.0.1/16 dev docker0",
                *(f"link set {link} up" for link in links),
            )
        for host in NUMBERS:
            # The kernel may take a second to notice a carrier, but does so when asked.
            self.ip(host, *(f"link show {link}" for link in links))

    def ip(self, host, *commands):
        batch = "\n".join(commands)
        run("ip", "-n", self.namespaces[host], "-batch", "-", input=batch, stdout=subprocess.PIPE)

    def limit(self, interface, rate):
        """Let ``interface`` send no faster than ``rate``, on both hosts."""
        words = f"qdisc replace dev {interface} root tbf rate {rate} burst 64k latency 20ms"
        for namespace in self.namespaces.values():
            run("tc", "-n", namespace, *words.split())

    def sent(self, host):
        """How many bytes each interface of ``host`` has sent."""
        shown = run("ip", "-n", self.namespaces[host], "-j", "-s", "link", capture_output=True)
        return {x["ifname"]: x["stats64"]["tx"]["bytes"] for x in json.loads(shown.stdout)}

    def cut(self, interface):
        """Pull the cable at ``b``. Neither side is told."""
        self.ip("b", f"link set {interface} down")

    def on(self, host):
        """The words that run a command on ``host``."""
        enter = ["unshare", "--uts", "sh", "-c", ENTER, "sh", host, self.folder / f"hosts-{host}"]
        return ["ip", "netns", "exec", self.namespaces[host], *enter]

    def start_daemon(self, host, *command, **options):
        daemon = subprocess.Popen([*self.on(host), *command], stdin=subprocess.DEVNULL, **options)
        self.daemons.append(daemon)
        return daemon

    def start_sshd(self):
        """Start sshd on ``b``, and give the ssh command that may log in there."""
        key = self.folder / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        settings = [f"AuthorizedKeysFile={key}.pub", f"SetEnv=HOME={self.folder}", "UsePAM=no"]
        settings += ["StrictModes=no", "PidFile=none", "PermitUserRC=no"]
        script = 'mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec /usr/sbin/sshd "$@"'
        flags = ["-D", "-e", "-f", os.devnull, "-h", key, *(f"-o{each}" for each in settings)]
        sshd = self.start_daemon("b", "sh", "-c", script, "sh", *flags, stderr=subprocess.PIPE)
        assert select.select([sshd.stderr], [], [], LIMIT)[0]
        assert b"Server listening" in sshd.stderr.readline()
        known = self.folder / "known_hosts"
        known.write_text("* " + key.with_suffix(".pub").read_text())
        return shlex.join(
            ["ssh", "-F", os.devnull, "-i", str(key), f"-oUserKnownHostsFile={known}"]
        )

    def remove(self):
        """Remove it all. Returns the commands that had not ended by themselves."""
        for daemon in reversed(self.daemons):
            with daemon:
                daemon.terminate()
        survivors = []
        for namespace in self.made:
            for pid in run("ip", "netns", "pids", namespace, capture_output=True).stdout.split():
                with contextlib.suppress(OSError), open(syscalls.pidfd_open(int(pid))) as handle:
                    with open(f"/proc/{pid}/comm") as file:
                        name = file.read().strip()
                    # Behind a cut link, sshd waits for hours.
                    patience = 0 if survivors or name == "sshd" else LIMIT / 3
                    if not select.select([handle], [], [], patience)[0]:
                        syscalls.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                        survivors += [name] * (name != "sshd")
            run("ip", "netns", "delete", namespace)
        return survivors
