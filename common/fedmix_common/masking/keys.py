"""A site's identity, which lasts, and the key that it signs for one connection."""

import json
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmix_common import limits

KEY_BYTES = 32


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=purpose).derive(secret)


class Identity:
    def __init__(self, seed: bytes) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = self._private.public_key().public_bytes_raw()

    @classmethod
    def of(cls, secret: bytes, name: str) -> "Identity":
        return cls(derive_key(secret, b"fedmix signing key/" + name.encode()))

    def sign(self, message: bytes) -> bytes:
        return self._private.sign(message)


class ExchangeKey:
    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(seed)
        self.public = self._private.public_key().public_bytes_raw()
        self.shared_with = lru_cache(limits.WORKERS)(self._exchange)

    def _exchange(self, peer: bytes) -> bytes:
        return self._private.exchange(X25519PublicKey.from_public_bytes(peer))


def key_statement(run: str, name: str, key: bytes) -> bytes:
    """What an identity signs."""
    return json.dumps(["fedmix exchange key", run, name, key.hex()]).encode()


@lru_cache(limits.WORKERS)  # every roster repeats them
def is_signed(identity: bytes, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


@lru_cache(limits.WORKERS)
def is_usable(key: bytes) -> bool:
    """A point of small order gives everyone the same shared secret."""
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(key))
    except ValueError:
        return False
    return True
