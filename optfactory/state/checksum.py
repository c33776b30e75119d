"""Notice a state file whose bytes have changed. docs/state-format.md specifies the checksum."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

_WORDS = 512

LONGEST = json.dumps({"tensors": 2**32, "metadata": 2**32, "length": 2**32})
"""Holds a checksum's place until the tensors have been written."""


def digest(key: str, like: Any, pieces: Iterable[Any]) -> bytes:
    """What the checksum covers of a tensor's bytes. All but the last piece fill whole pages."""
    parts = [f"{key} {like.dtype.name} {list(like.shape)}".encode()]
    for data in pieces:
        whole = len(data) - len(data) % (8 * _WORDS)
        # Summing runs at the speed of memory, and CRC-32 at a tenth of that.
        if whole:
            parts.append(data[:whole].view("<u8").reshape(-1, _WORDS).sum(1, dtype="<u8").tobytes())
        parts.append(data[whole:].tobytes())
    return b"".join(parts)


def of(digests: Mapping[str, bytes], metadata: Mapping[str, str]) -> str:
    """The checksum of a file's tensors, and of its other metadata."""
    crc = 0
    for key in sorted(digests):
        crc = zlib.crc32(digests[key], crc)
    text = "".join(k + v for k, v in sorted(metadata.items()) if k != "checksum").encode()
    return json.dumps({"tensors": crc, "metadata": zlib.crc32(text), "length": len(text)})


def holds(digests: Mapping[str, bytes], metadata: Mapping[str, str]) -> bool:
    """Whether the checksum, if any, fits. Metadata of another length was edited, not damaged."""
    if "checksum" not in metadata:
        return True
    saved, found = json.loads(metadata["checksum"]), json.loads(of(digests, metadata))
    edited = saved["length"] != found["length"]
    return bool(saved["tensors"] == found["tensors"] if edited else saved == found)
