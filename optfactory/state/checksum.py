"""Notice a state file whose bytes have changed. docs/state.md specifies the checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_WORDS = 512


def of(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    """The checksum of a file's tensors, and of its other metadata."""
    crc = 0
    for key, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{key} {array.dtype.name} {list(array.shape)}".encode(), crc)
        data = array.reshape(-1).view(np.uint8)
        whole = len(data) - len(data) % (8 * _WORDS)
        # Summing runs at the speed of memory, and CRC-32 at a tenth of that.
        if whole:
            crc = zlib.crc32(data[:whole].view("<u8").reshape(-1, _WORDS).sum(1, dtype="<u8"), crc)
        crc = zlib.crc32(data[whole:], crc)
    text = "".join(k + v for k, v in sorted(metadata.items()) if k != "checksum").encode()
    return json.dumps({"tensors": crc, "metadata": zlib.crc32(text), "length": len(text)})


def holds(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> bool:
    """Whether the checksum, if any, fits. Metadata of another length was edited, not damaged."""
    if "checksum" not in metadata:
        return True
    saved, found = json.loads(metadata["checksum"]), json.loads(of(arrays, metadata))
    edited = saved["length"] != found["length"]
    return bool(saved["tensors"] == found["tensors"] if edited else saved == found)
