"""A real S3 server on loopback: SeaweedFS, with telemetry disabled."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from pyarrow import fs

from tests.polling import wait_until

# Above Ray's worker ports and below the ephemeral range, where the OS may assign a port twice.
_CANDIDATE_PORTS = iter(range(20_000 + os.getpid() % 10_000, 32_768))


def find_free_port():
    """Return a loopback port that is unused and has not been returned before."""
    return next(port for port in _CANDIDATE_PORTS if not _is_listening(port))


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class S3Server:
    """Two processes: the store, and its S3 gateway."""

    def __init__(self, directory):
        self._directory, self.port, self.secret = directory, find_free_port(), secrets.token_hex(16)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._ports = ports = {
            f"{component}.{option}": find_free_port()
            for component in ("master", "volume", "filer")
            for option in ("port", "port.grpc")
        }
        self._filer_address = f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
        self._store = self._start_process(
            "server -ip=127.0.0.1 -dir=. -filer -filer.localSocket=filer.sock -master.telemetry=false",
            "-master.peers=none -master.volumeSizeLimitMB=256 -volume.max=64 -volume.minFreeSpace=100MiB",
            *(f"-{name}={port}" for name, port in ports.items()),
        )

    def start(self):
        """Start the gateway, and wait until it accepts connections."""
        self._gateway = self._start_process(
            f"s3 -filer={self._filer_address} -port={self.port} -port.grpc={find_free_port()}",
            "-port.iceberg=0 -localSocket=s3.sock -iam=false",
        )
        wait_until(lambda: _is_listening(self.port), 60)

    def stop(self):
        """Kill the gateway. The store keeps its data."""
        self._gateway.kill()
        self._gateway.wait()

    def close(self):
        """Kill both processes, and delete their socket files."""
        self.stop()
        self._store.kill()
        self._store.wait()
        for port in self._ports.values():
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_file.unlink()

    def _start_process(self, *arguments):
        command = ["weed", "-logtostderr", *" ".join(arguments).split(), "-ip.bind=127.0.0.1"]
        with open(self._directory / "weed.log", "a") as log:
            return subprocess.Popen(
                command, cwd=self._directory, env=os.environ | self.environment, stderr=log, stdout=log
            )


@contextmanager
def start_s3_server(directory):
    """Start a server, and direct s3://bucket to it in this process and its children."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed`, as an S3 server")
    server = S3Server(directory)
    try:
        server.start()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            fs.FileSystem.from_uri("s3://bucket?allow_bucket_creation=true")[0].create_dir("bucket")
            yield server
    finally:
        server.close()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
