"""A model in Ollama or llama-server, asked through the OpenAI endpoint that both have.

http.client follows no redirect and uses no proxy, so a request goes only to the address that the user gave.
"""

import http.client
import ipaddress
import json
import time
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from errors import UserError, first_line

# llama-server answers 503 while it loads a model, and Ollama when its queue is full. The others are a gateway's.
TRY_AGAIN = (429, 502, 503, 504)
WAITS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds; a large model takes minutes to load
TIMEOUT, MOST_TOKENS = 1800, 4096  # of one reply, which may have long reasoning and come from a CPU
# Ollama reads the first, and llama-server the second. A model that thinks can use up its tokens before it answers.
NO_THINKING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
# These can be about one request: it is too long, or the model's reply has failed the server's parser.
OF_ONE_REQUEST = (400, 413, 422, 500)
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # from reading JSON of another shape


class Refused(Exception):
    """The server has failed on this request, and may well answer the next."""


class ChatServer:
    def __init__(self, url: str, model: str) -> None:
        self.url, self.model, self.has_answered = url, model, False
        try:
            self.address = urlsplit(url if "://" in url else f"http://{url}")
            self.host, self.port = self.address.hostname or "", self.address.port
        except ValueError:
            self.host = ""
        if not self.host or self.address.scheme not in ("http", "https"):
            raise UserError(f"--server {url} is not an address; write one like http://127.0.0.1:11434")

    def elsewhere(self) -> str | None:
        """Say where the text of a request would go, if that is not this PC."""
        if self.model.lower().endswith((":cloud", "-cloud")):  # Ollama passes these on
            return "Ollama's cloud"
        with suppress(ValueError):
            number = ipaddress.ip_address(self.host)
            return None if number.is_loopback or number.is_unspecified else self.host
        return None if self.host == "localhost" else self.host

    def ask(self, prompt: str, schema: dict[str, Any], seed: int) -> str:
        """Ask for the model's reply. The server holds it to the JSON schema, unless it runs out of tokens.

        A UserError means that no request can succeed, and Refused that this one did not.
        """
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
            **{"temperature": 0.7, "seed": seed, "max_tokens": MOST_TOKENS},
            **NO_THINKING,
        }
        reply = self._with_retries(json.dumps(request).encode())
        try:
            return str(json.loads(reply)["choices"][0]["message"]["content"] or "")
        except MISSHAPEN:
            raise Refused(f"{self.url} did not answer as Ollama or llama-server does") from None

    def _with_retries(self, body: bytes) -> bytes:
        for wait in (*WAITS, None):
            try:
                response, reply = self._post(body)
            except (OSError, http.client.HTTPException) as error:
                problem = f"cannot reach {self.url} ({first_line(error)}); start the server, or check --server"
                if not self.has_answered:  # one that has answered before may be restarting
                    break
            else:
                self.has_answered = True
                if response.status == 200:
                    return reply
                said = f"{self.url} answered {response.status} ({_complaint(reply) or response.reason})"
                if response.status in OF_ONE_REQUEST:
                    raise Refused(said)
                problem = (
                    f"{said}; {'try again later' if response.status in TRY_AGAIN else 'check --server and --model'}"
                )
                if response.status not in TRY_AGAIN:
                    break
                if wait is not None and (asked := response.getheader("Retry-After", "")).isdecimal():
                    wait = min(int(asked), sum(WAITS))
            time.sleep(wait or 0)
        raise UserError(problem)

    def _post(self, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        kind = http.client.HTTPSConnection if self.address.scheme == "https" else http.client.HTTPConnection
        path = self.address.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        with closing(kind(self.host, self.port or kind.default_port, timeout=TIMEOUT)) as connection:
            connection.request("POST", f"{path}/v1/chat/completions", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response, response.read()


def _complaint(reply: bytes) -> str:
    with suppress(*MISSHAPEN):
        return str(json.loads(reply)["error"]["message"])[:200]
    return ""
