"""Secure aggregation: the changes are added as integers, under masks that cancel only in the sum.

Each pair of clients agrees on a key by X25519, anew at every start. For every message it gives them the same ChaCha20
stream, which the one adds and the other subtracts, modulo 2**32. Nothing can take a lost client's masks out again, so
a round that loses one is dropped. docs/privacy.md says what this assumes.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from system import console
from techniques.sums import ROUND_SLICE, Change, InBf16, Link, Sums

TICK, LARGEST = 2**-40, 2**12  # of the fixed point in which a tensor's bound travels


class Masked(InBf16):
    def __init__(self, link: Link, sizes: list[int], gather: Callable[[Any], list[Any]]) -> None:
        super().__init__(link, sizes)
        self.words = [(size + 1) // 2 for size in sizes]  # two numbers of 16 bits share one, so it costs what bf16 does
        self.messages = 0
        secret = X25519PrivateKey.generate()
        told = gather(secret.public_key().public_bytes_raw().hex() if link.leads else None)
        public = [bytes.fromhex(key) for key in told if key]
        everyone = hashlib.sha256(b"".join(public)).digest()
        self.keys = {
            other: HKDF(hashes.SHA256(), 32, everyone, b"hometrain secure sum").derive(
                secret.exchange(X25519PublicKey.from_public_bytes(key))
            )
            for other, key in enumerate(public)
            if link.leads and other != link.number
        }
        console.row("keys", f"{everyone[:16].hex(' ', 2)}; if another client sees other digits, stop")

    def masked_sum(self, words: Tensor) -> None:
        """Add these up over the clients, in place. The words are int32 or int64, and wrap around."""
        self.messages += 1  # a stream is never used twice
        for other, key in self.keys.items():
            nonce = bytes(8) + self.messages.to_bytes(8, "little")  # it begins with the block counter
            stream = Cipher(algorithms.ChaCha20(key, nonce), None).encryptor()
            for part in words.split(ROUND_SLICE):
                mask = torch.from_numpy(np.frombuffer(stream.update(bytes(part.nbytes)), part.numpy().dtype).copy())
                part.add_(mask) if self.link.number < other else part.sub_(mask)
        self.link.all_reduce(words)

    def add_up(self, change: Change) -> Sums:
        """Add the changes up in fixed point. The scale comes from the clients' largest numbers, under masks too."""
        bounds = torch.zeros(len(self.sizes), dtype=torch.int64)
        for number, own in enumerate(change()):
            bounds[number] = (own.abs().max().double().clamp(max=LARGEST) / TICK).ceil()
        self.masked_sum(bounds)
        units = (bounds.clamp(min=1).double() * TICK / (2**15 - self.link.workers)).tolist()  # room for the rounding
        flat = torch.zeros(sum(self.words), dtype=torch.int32)
        for piece, own, unit in zip(flat.split(self.words), change(), units, strict=False):
            whole = torch.zeros(2 * len(piece), dtype=torch.int32)
            whole[: len(own)] = (own.clamp(-LARGEST, LARGEST) / unit).round()
            piece.copy_(whole[0::2] + whole[1::2] * 2**16)
        self.masked_sum(flat)
        pieces = zip(flat.split(self.words), self.sizes, units, strict=True)
        return ((halves(piece)[:size] * unit, None) for piece, size, unit in pieces)


def halves(words: Tensor) -> Tensor:
    """Split 32-bit words into their signed 16-bit halves. A negative low half has borrowed from the high one."""
    low = words.short().int()
    return torch.stack([low, (words - low) >> 16], 1).flatten().float()
