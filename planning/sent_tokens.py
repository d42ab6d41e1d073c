"""A PC that has joined with a code reads no data. Rank 0 sends it the tokens, and it keeps them in its cache."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from control import Ranks
from planning import received
from system import console, launcher, storage
from technique import Plain
from tokenizing import prompting, template
from tokenizing.exchanges import EXCHANGE
from tokenizing.row_records import CHAT, PAIR, PROMPT
from tokenizing.tokens import Tokens

ARRAYS = ("ids", "is_target", "chats", "exchanges", "columns")
_KINDS = (*map(np.dtype, ("u1", "<u2", "<u4", "?", "<f8")), CHAT, PAIR, PROMPT, EXCHANGE)  # no objects
DTYPES = {str(each): each for each in _KINDS}
PACKET = 2**20  # bytes; each must cross a slow link within --timeout


def are_awaited(technique: Plain) -> bool:
    return bool(launcher.joined()) and not technique.own_data


def share(
    technique: Plain, ranks: Ranks, own: list[Tokens], most: int, tokenizer: Any, reading: dict[str, Any]
) -> tuple[list[Tokens], int]:
    """Return the tokens, and the length that they were split at. A PC that reads the data has its own. All call it."""
    if not launcher.has_code() or technique.own_data:
        return own, most
    peers, home, arrays = ranks.peers, launcher.joined(), dict[str, np.ndarray]()
    index: dict[str, Any] = {"most": most, "thinking": reading.get("thinking")}
    if home and ranks.rank == 0:  # PC 0 is away
        index = json.loads((home / "tokens.json").read_bytes())
        own = [_opened(each) for each in index["tokens"]]
    index = peers.from_rank_0(lambda: index | {"tokens": [_described(each, arrays) for each in own]})
    for rank, asks in enumerate(peers.gather(bool(home and ranks.rank and not peers.local_rank))):
        if asks and ranks.rank == 0:
            _serve(ranks, rank, arrays)
        elif asks and home and ranks.rank == rank:
            for each in index["tokens"]:
                _opened(each, ranks)
            dist.send(torch.zeros(32, dtype=torch.uint8), 0, ranks.control)
            storage.write_text(home / "tokens.json", json.dumps(index))
        peers.gather()
    if not home:
        return own, most
    encoded = [_opened(each) for each in index["tokens"]]
    # Tokenizing would have done these to the tokenizer.
    if index["thinking"] and not reading.get("thinking"):
        reading["thinking"] = True
        prompting.switch_thinking_on(tokenizer)
    if any(each.info["chat"] for each in encoded):
        template.choose(tokenizer)
    count = sum(len(part.ids) for each in encoded for part in each.all_parts)
    console.row("data", f"{console.plural(count, 'token')} from PC 0")
    return encoded, int(index["most"])


def _described(tokens: Tokens, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Describe the tokens as JSON, and add their arrays to `arrays` under the SHA-256 of each."""
    files = {}
    for name in ARRAYS:
        if len(content := getattr(tokens, name).view(np.uint8)):
            arrays[digest := hashlib.sha256(content).hexdigest()] = content
            files[name] = [digest, len(content)]
    return {
        "files": files,
        "dtypes": {name: str(getattr(tokens, name).dtype) for name in ARRAYS},
        "info": {name: value for name, value in tokens.info.items() if name != "folder"},
        "parts": [_described(part, arrays) for part in tokens.parts],
    }


def _serve(ranks: Ranks, rank: int, arrays: dict[str, np.ndarray]) -> None:
    """Send that rank each array that it asks for, until it asks for one that there is not."""
    wanted = torch.empty(32, dtype=torch.uint8)
    while True:
        dist.recv(wanted, rank, ranks.control)
        if (content := arrays.get(wanted.numpy().tobytes().hex())) is None:
            return
        for start in range(0, len(content), PACKET):
            dist.send(torch.from_numpy(content[start : start + PACKET].copy()), rank, ranks.control)


def _opened(described: dict[str, Any], ranks: Ranks | None = None) -> Tokens:
    """The tokens from the cache. Those that it lacks are fetched from rank 0."""
    sizes = dict(described["files"].values())

    def fetch(digest: str) -> Iterator[bytes]:
        if not ranks:
            raise FileNotFoundError(2, "the tokens have gone from it, and only PC 0 has them", str(launcher.joined()))
        dist.send(torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8), 0, ranks.control)
        for start in range(0, sizes[digest], PACKET):
            dist.recv(packet := torch.empty(min(PACKET, sizes[digest] - start), dtype=torch.uint8), 0, ranks.control)
            yield packet.numpy().tobytes()

    def mapped(path: Path) -> np.ndarray:
        dtype = DTYPES[described["dtypes"][path.name]]
        return np.memmap(path, dtype, mode="r").view(np.ndarray) if path.exists() else np.empty(0, dtype)

    folder = received.files("tokens", described["files"], fetch)
    arrays = {name: mapped(folder / name) for name in ARRAYS}
    parts = tuple(_opened(part, ranks) for part in described["parts"])
    return Tokens(**arrays, info=described["info"] | {"folder": str(folder)}, parts=parts)
