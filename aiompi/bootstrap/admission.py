"""How a rank and the rendezvous server prove the job's secret to each other. No I/O.

Each step is a line of the control protocol. The server sends ``hello`` with its version and a
nonce. The rank sends ``claim``: a nonce, its rank, the size, its host, which channel this is, and
a proof over all that. The server sends ``welcome`` with a proof of its own, or ``refused``.
"""

import hmac
import json
from typing import Any

LONGEST_LINE = 1024
CHANNELS = ("pmi", "control")
CLAIMED = ("nonce", "rank", "size", "host", "channel")


def proof(secret: str, role: str, server_nonce: str, claim: dict[str, Any]) -> str:
    """What only a holder of ``secret`` can say of this one exchange."""
    said = json.dumps([role, server_nonce, *(claim.get(name) for name in CLAIMED)])
    return hmac.digest(secret.encode(errors="surrogateescape"), said.encode(), "sha256").hex()


def is_proven(message: dict[str, Any], expected: str) -> bool:
    """Whether ``message`` carries the proof ``expected``."""
    given = message.get("proof")
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, expected)


def read_step(line: bytes) -> dict[str, Any]:
    """The fields of a line from a stranger: none, if it is junk."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}
