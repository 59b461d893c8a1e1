"""A busy port and a card that frees slowly, for tests/standin/troubles.py."""

import os
import socket

from standin_cann.process import FOLDER, CannError

HCCL_INTERNAL = 4


def start_service():
    """What the first rank of a communicator does before the others can join."""
    if port := os.environ.get("HCCL_IF_BASE_PORT"):
        try:
            socket.create_server(("127.0.0.1", int(port))).close()
        except OSError:
            raise CannError(HCCL_INTERNAL, f"Cannot bind the port {port}.", "EJ0003") from None
    if os.environ.get("STANDIN_FREES_SLOWLY"):
        holder = FOLDER / "holder"
        if holder.exists() and holder.read_text() != str(os.getpid()):
            holder.unlink()
            raise CannError(HCCL_INTERNAL, "The HCCP process did not start.", "EJ0001")
        holder.write_text(str(os.getpid()))
