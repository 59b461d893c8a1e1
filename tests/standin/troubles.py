"""Variables that give a stand-in server a problem of its own. Add them to its environment."""

import socket
from contextlib import contextmanager

# After each process that has used HCCL, the next one fails once.
FREES_SLOWLY = {"STANDIN_FREES_SLOWLY": "1"}


def dead_card(number):
    return {"STANDIN_DEAD_CARD": str(number)}


@contextmanager
def busy_port():
    """Listens on loopback, on the port that HCCL is told to use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield {"HCCL_IF_BASE_PORT": str(listener.getsockname()[1])}
