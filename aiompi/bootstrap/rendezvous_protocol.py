"""The handshake between a rank and the rendezvous server.

It is kept apart from the client, so that the server starts without importing asyncio.
"""

import aiompi
from aiompi._util.handshake import HandshakeProtocol

CHANNELS = ("pmi", "control")
RANK_TAKEN = 0
"""The server's verdict if another process has joined as this rank. Any other is the job's size."""


def handshake_protocol() -> HandshakeProtocol:
    """A client's identity is its rank, the job's size, its host and an index into `CHANNELS`."""
    return HandshakeProtocol(
        magic=b"aiompi-rdzv",
        version=aiompi.__version__,
        identity_format="!II32sB",
        wrong_protocol="what listens there is not aiompi; choose another port",
        wrong_version=(
            "rank 0 has aiompi {theirs}, and this rank has {ours}; "
            "install the same version everywhere"
        ),
        wrong_secret="its AIOMPI_SECRET is not that of rank 0",
    )
