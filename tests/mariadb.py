"""A real MariaDB server for the tests, on loopback, with its data in a folder of their own."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import quote

import pytest

PASSWORD = "s3cret@密码/x"


def url_at(port, password=PASSWORD):
    return f"mysql://tester:{quote(password, safe='')}@127.0.0.1:{port}"


@contextmanager
def running_mariadb(folder):
    """Gives the server's URL, without a database."""
    server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not server:
        pytest.skip("MariaDB is not installed (Debian package mariadb-server)")
    options = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
    options += ["--innodb-log-file-size=8M", "--skip-name-resolve"]
    subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, capture_output=True)
    (folder / "init.sql").write_text(
        f"SET NAMES utf8mb4;\nGRANT ALL ON *.* TO tester@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n", "utf-8"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options += [
        "--bind-address=127.0.0.1",
        f"--port={port}",
        "--socket=socket",
        f"--init-file={folder}/init.sql",
    ]
    log = folder / "log"
    with log.open("wb") as output:
        process = subprocess.Popen([server, *options], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "ready for connections" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield url_at(port)
    finally:
        process.kill()
        process.wait()
