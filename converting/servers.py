"""A llama-server or an Ollama of our own, on a loopback port, for as long as a step needs it."""

import http.client
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from system.network import LOOPBACK, free_port

LOADING_SECONDS, STOPPING_SECONDS = 600, 10
REQUEST_SECONDS = 7200  # one request has Ollama convert and quantize a whole model


@dataclass(frozen=True)
class Server:
    port: int
    environment: dict[str, str]  # with it, Ollama's command line talks to this server

    def ask(self, path: str, **body: Any) -> Any:
        return json.loads(self.send("POST", path, json.dumps(body).encode()))

    def send(self, method: str, path: str, body: bytes | BinaryIO | None = None) -> bytes:
        """Send a request and return the reply. Any failure is an OSError, in the server's own words if it has some."""
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, REQUEST_SECONDS, blocksize=2**20)) as link:
            try:
                link.request(method, f"/{path}", body)
                reply = (response := link.getresponse()).read()
            except http.client.HTTPException as error:
                raise OSError(f"the server broke off: {error}") from None
        if response.status >= 300:
            with suppress(ValueError, LookupError, TypeError):
                raise OSError(str(json.loads(reply)["error"]))
            raise OSError(f"status {response.status}")
        return reply


def reason(output: str) -> str:
    lines = output.strip().splitlines() or ["it says nothing"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()[:300]


@contextmanager
def _running(command: list[str], server: Server, health: str) -> Iterator[Server]:
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=server.environment) as process,
    ):
        try:
            deadline = time.monotonic() + LOADING_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    server.send("GET", health)
                    break
                time.sleep(0.05)
            else:
                output.seek(0)
                raise OSError(reason(output.read().decode(errors="replace")))
            yield server
        finally:
            process.terminate()  # a killed Ollama would leave its runner behind
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOPPING_SECONDS)
            process.kill()


@contextmanager
def llama_server(file: Path) -> Iterator[Server]:
    """Run llama-server to lay out and tokenize prompts. It writes no reply, so its weights are only memory-mapped."""
    port = free_port(LOOPBACK)
    flags = f"--host {LOOPBACK} --port {port} --jinja -c 256 -np 1 --fit off --device none --no-warmup --no-repack"
    command = ["llama-server", "-m", str(file.absolute()), *flags.split()]
    with _running(command, Server(port, dict(os.environ)), "health") as server:
        yield server


@contextmanager
def ollama(folder: Path) -> Iterator[Server]:
    """Run Ollama with its models, keys and temporary files in `folder`, so that the user's own is left alone."""
    port = free_port(LOOPBACK)
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as home:
        own = dict.fromkeys(("HOME", "TMPDIR", "OLLAMA_MODELS"), home)
        own |= {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_KV_CACHE_TYPE": "f16"}
        with _running(["ollama", "serve"], Server(port, os.environ | own), "api/version") as server:
            yield server
