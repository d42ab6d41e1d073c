"""The join code: PC 0's address and port and the run's secret, as one word that a person can type."""

import base64
import binascii
import hashlib
import re
import socket
from dataclasses import dataclass, field
from functools import cached_property

from errors import UserError

MOST_PCS = 16  # in a range or with a code
SECRET_BYTES = 12
PUBLIC = bytes(SECRET_BYTES)  # the "secret" of PCs that meet by --node-rank, on a trusted network
_STANDARD, _CROCKFORD = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", "0123456789abcdefghjkmnpqrstvwxyz"


@dataclass(frozen=True)
class Code:
    address: str  # or a host name
    port: int
    secret: bytes = field(repr=False)

    def word(self) -> str:
        try:
            host = socket.inet_pton(socket.AF_INET, self.address)
        except OSError:
            host = self.address.encode().ljust(5)  # four bytes would be read as an IPv4 address
        body = host + self.port.to_bytes(2, "big") + self.secret
        letters = base64.b32encode(body + _check(body)).decode().rstrip("=")
        return "-".join(re.findall(".{1,4}", letters.translate(str.maketrans(_STANDARD, _CROCKFORD))))

    @classmethod
    def read(cls, word: str) -> "Code":
        """Case and hyphens do not matter, and letters that look like 0 and 1 are taken for those."""
        letters = re.sub(r"[\W_]", "", word.lower()).translate(str.maketrans(_CROCKFORD + "oil", _STANDARD + "ABB"))
        try:
            whole = base64.b32decode(letters + "=" * (-len(letters) % 8))
        except ValueError:
            whole = b""
        body, at = whole[:-2], -2 - SECRET_BYTES
        if len(body) < 4 - at or whole[-2:] != _check(body):
            raise UserError("the code after --join has a typing mistake; compare it with the one that PC 0 shows")
        host = socket.inet_ntoa(body[:at]) if len(body[:at]) == 4 else body[:at].decode(errors="replace").strip()
        return cls(host, int.from_bytes(body[at : at + 2], "big"), body[at + 2 :])

    @cached_property
    def _stretched(self) -> bytes:
        """scrypt makes each guess at the secret costly, for someone who has recorded a handshake."""
        return hashlib.scrypt(self.secret, salt=b"hometrain join code", n=2**14, r=8, p=1, dklen=96)

    @property
    def seeds(self) -> tuple[bytes, bytes]:
        """The seeds of two keys: that of a PC which listens, and that of one which calls."""
        return self._stretched[:32], self._stretched[32:64]

    @property
    def name(self) -> str:
        """A name for the run that tells nothing of the secret."""
        return self._stretched[64:70].hex()

    def loopback(self, pc: int) -> str:
        """The address of that PC's ranks. It is the same on every PC, and never leaves the one that uses it."""
        return f"127.{1 + self._stretched[70] % 254}.{self._stretched[71]}.{1 + pc}"


def _check(body: bytes) -> bytes:
    return binascii.crc_hqx(body, 1).to_bytes(2, "big")
