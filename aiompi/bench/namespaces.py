"""Jobs on two hosts, which are network namespaces that veth pairs join.

Each job has namespaces of its own, which end with its processes. Making them needs no root where
the system allows user namespaces.
"""

import shlex
import subprocess
import sys

from aiompi.bench.job import JobCommand

TIMEOUT = 60


def _configure(name: str, number: int, host: int, rate: str) -> list[str]:
    limit = f"tc qdisc add dev {name} root tbf rate {rate} burst 128k latency 20ms"
    return [
        f"ip address add 10.99.{number}.{host}/24 dev {name}",
        f"ip link set {name} up",
        *([limit] if rate else []),
    ]


def _hosts(links: int, rate: str) -> tuple[list[str], list[str]]:
    """The words that run a command on a new host, and the remote shell that makes the other."""
    near, far = ["ip link set lo up"], ["ip link set lo up"]
    for number in range(links):
        near.append(f"ip link add near{number} type veth peer far{number}")
        near += _configure(f"near{number}", number, 1, rate)
        far.append(f"nsenter --target $PPID --net ip link set far{number} netns $$")
        far += _configure(f"far{number}", number, 2, rate)
    # The kernel may take a second to notice a carrier, but does so when asked.
    show = "ip link show {}{} > /dev/null"
    far += [show.format("far", number) for number in range(links)]
    far += [f"nsenter --target $PPID --net {show.format('near', n)}" for n in range(links)]
    return (
        [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            " && ".join([*near, 'exec "$@"']),
            "sh",
        ],
        ["unshare", "--net", "sh", "-c", " && ".join([*far, 'exec sh -c "$1"'])],
    )


def why_unavailable(rate: str = "") -> str:
    """Why such hosts can't be made here. Empty if they can."""
    command = [*_hosts(1, rate)[0], "true"]
    trial = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    return trial.stderr.strip() if trial.returncode else ""


def two_hosts(transport: str, setting: str, links: int = 1, rate: str = "") -> JobCommand:
    """One rank on each host, with a ``setting`` such as ``AIOMPI_TLS=off``.

    ``rate`` limits each link, in the words of ``tc``.
    """
    on_near_host, remote_shell = _hosts(links, rate)
    launcher = [sys.executable, "-m", "aiompi.launch", "--transport", transport, "--grace", "1"]
    hosts = ["--hosts", "localhost,10.99.0.2", "--rsh", shlex.join(remote_shell)]
    command = [*on_near_host, "env", setting, *launcher, *hosts]
    return JobCommand(setting, [*command, "-m", "aiompi.bench.rank", transport], 2)
