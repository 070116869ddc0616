"""Encode and decode version 1 of the stored bytes. Each object is one line of ASCII, then its payload:

    magicache/1 json CHECKSUM SIGNATURE     a record, named variants/<key>/<id>
    magicache/1 zstd CHECKSUM SIGNATURE     a compressed blob, named blobs/<ab>/<SHA-256 of the content>
    magicache/1 raw                         a plain blob, named likewise

CHECKSUM (xxh3-128) and SIGNATURE (HMAC-SHA256, or `-`) cover `magicache/1 <encoding> <name>\\n` and the
payload, so an object means nothing under another name. A plain blob needs neither: nothing decodes
it, and the signed record that leads to it holds its SHA-256.
"""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import xxhash

from magicache.errors import Damaged
from magicache.store.records import Details, Variant, VariantKind

VERSION_FOLDER = "v1"
MAGIC = b"magicache/1 "
MAX_RECORD_BYTES = 64 << 20
MAX_BLOB_BYTES = 2 << 30
MAX_HEADER_BYTES = 128
MAX_VARIANTS_PER_KEY = 65_536  # each rank of a large job may have several

Keys = Sequence[bytes]  # the first signs, any verifies; with none, signatures are ignored

_PART_BYTES = 16 << 20
_RAW_HEADER = b"magicache/1 raw\n"
OBJECT_NAME = r"variants/[0-9a-f]{32}/[0-9a-f]{32}|blobs/[0-9a-f]{2}/[0-9a-f]{64}"
_HEX = frozenset("0123456789abcdef")
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("key", "id", "kind", "tag", "frame", "reason", "fallback"), (str,)),
    **dict.fromkeys(("created", "compile_seconds"), (int, float)),
    **dict.fromkeys(("factors", "blobs", "details"), (dict,)),
}


class Untrusted(Damaged):
    """The bytes are intact, but none of our keys signed them. They may serve someone else, so they stay."""


def is_damage(error: BaseException) -> bool:
    """Say whether the error proves that stored bytes can serve nobody. Nothing else is a reason to delete them."""
    return isinstance(error, Damaged) and not isinstance(error, Untrusted)


def blob_id(data: bytes) -> str:
    """Return the id of a blob with this content, which is its SHA-256."""
    return hashlib.sha256(data).hexdigest()


def by_id(contents: Mapping[str, bytes]) -> tuple[dict[str, str], dict[str, bytes]]:
    """Turn contents by role into a variant's `blobs` and the contents by id, as `Store.publish` takes them."""
    ids = {role: blob_id(content) for role, content in contents.items()}
    return ids, {ids[role]: content for role, content in contents.items()}


def is_hex(text: object, digits: int) -> bool:
    return isinstance(text, str) and len(text) == digits and _HEX.issuperset(text)


def key_folder(key: str) -> str:
    if not is_hex(key, 32):
        raise ValueError(f"a key is 32 hex digits, not {key!r}")
    return f"variants/{key}"


def record_name(key: str, variant_id: str) -> str:
    if not is_hex(variant_id, 32):
        raise ValueError(f"a variant's id is 32 hex digits, not {variant_id!r}")
    return f"{key_folder(key)}/{variant_id}"


def blob_name(sha256: str) -> str:
    if not is_hex(sha256, 64):
        raise ValueError(f"a blob's id is 64 hex digits, not {sha256!r}")
    return f"blobs/{sha256[:2]}/{sha256}"


def size_limit(name: str) -> int:
    """Return the most bytes that an object of this name may have."""
    if name.startswith("leases/"):
        return 1 << 10
    return MAX_HEADER_BYTES + (MAX_BLOB_BYTES if name.startswith("blobs/") else MAX_RECORD_BYTES)


def encode_record(variant: Variant, keys: Keys) -> bytes:
    fields = {name: getattr(variant, name) for name in _FIELD_TYPES} | {"details": variant.details.to_json()}
    if problem := _find_invalid_field(fields):
        raise ValueError(f"the record has {problem}")
    payload = json.dumps(fields, separators=(",", ":")).encode()
    if len(payload) > MAX_RECORD_BYTES:
        raise ValueError(f"the record has {len(payload)} bytes; the limit is {MAX_RECORD_BYTES}")
    return seal("json", record_name(variant.key, variant.id), payload, keys)


def decode_record(name: str, stored: bytes, keys: Keys) -> Variant:
    """Verify a record's bytes and return its variant. Raises Damaged, or Untrusted for a wrong signature."""
    payload = _unseal("json", name, stored, keys)
    try:
        fields = json.loads(payload)
    except (ValueError, RecursionError):
        raise Damaged(f"{name} is not JSON") from None
    if problem := _find_invalid_field(fields):
        raise Damaged(f"{name} has {problem}")
    if record_name(fields["key"], fields["id"]) != name:
        raise Damaged(f"{name} holds the record of another name")
    fields["details"] = Details.from_json(fields["details"])
    return Variant(**{field: fields[field] for field in _FIELD_TYPES})  # later releases may add fields


def _find_invalid_field(fields: object) -> str | None:
    """Say in words which field of a record is missing or wrong, or return None if all are valid."""
    if not isinstance(fields, dict):
        return "no fields"
    for name, types in _FIELD_TYPES.items():
        if not isinstance(fields.get(name), types):
            return f"no valid `{name}`"
    valid = {
        "key": is_hex(fields["key"], 32),
        "id": is_hex(fields["id"], 32),
        "kind": fields["kind"] in get_args(VariantKind),
        "created": 0 <= fields["created"] < 1e11,
        "compile_seconds": abs(fields["compile_seconds"]) < 1e11,
        "factors": all(isinstance(value, str) for value in fields["factors"].values()),
        "blobs": all(is_hex(value, 64) for value in fields["blobs"].values()),
    }
    return next((f"no valid `{name}`" for name, holds in valid.items() if not holds), None)


def encode_blob(sha256: str, data: bytes, keys: Keys, *, compress_from: int) -> bytes:
    """Return a blob's bytes as they are stored. A large one is compressed if that saves a tenth."""
    if len(data) > MAX_BLOB_BYTES:
        raise ValueError(f"a blob has {len(data)} bytes; the limit is {MAX_BLOB_BYTES}")
    if len(data) >= compress_from:
        packed = _zstd().compress(data)
        if len(packed) < 0.9 * len(data):
            return seal("zstd", blob_name(sha256), packed, keys)
    return _RAW_HEADER + data


def decode_blob(sha256: str, stored: bytes, keys: Keys) -> bytes:
    """Verify a blob's stored bytes and return its content."""
    return b"".join(_verified_parts(sha256, stored, keys))


def check_blob(sha256: str, stored: bytes, keys: Keys) -> None:
    """Verify a blob as `decode_blob` does, with only a part of its content in memory at a time."""
    for _ in _verified_parts(sha256, stored, keys):
        pass


def content_size(name: str, stored: bytes, keys: Keys) -> int:
    """Return the size that a blob declares for its content. It is never decompressed beyond that."""
    if stored.startswith(_RAW_HEADER):
        return len(stored) - len(_RAW_HEADER)
    return _declared_size(name, _unseal("zstd", name, stored, keys))


def _verified_parts(sha256: str, stored: bytes, keys: Keys) -> Iterator[bytes]:
    """Yield a blob's content in parts, and raise Damaged after the last if its SHA-256 is wrong."""
    name, hasher = blob_name(sha256), hashlib.sha256()
    parts: Iterable[bytes]
    if stored.startswith(_RAW_HEADER):
        parts = [stored[len(_RAW_HEADER) :]]
    else:
        parts = _decompressed_parts(name, _unseal("zstd", name, stored, keys))
    for part in parts:
        hasher.update(part)
        yield part
    if hasher.hexdigest() != sha256:
        raise Damaged(f"{name} fails its checksum")


def _declared_size(name: str, packed: bytes) -> int:
    try:
        size = _zstd().get_frame_info(packed).decompressed_size
    except _zstd().ZstdError:
        raise Damaged(f"{name} cannot be decompressed") from None
    if size is None or size > MAX_BLOB_BYTES:
        raise Damaged(f"{name} does not declare a size within the limit of {MAX_BLOB_BYTES} bytes")
    return size


def _decompressed_parts(name: str, packed: bytes) -> Iterator[bytes]:
    size, stream = _declared_size(name, packed), _zstd().ZstdDecompressor()
    try:
        for start in range(0, size, _PART_BYTES):
            yield stream.decompress(b"" if start else packed, max_length=min(size - start, _PART_BYTES))
    except (_zstd().ZstdError, EOFError):
        raise Damaged(f"{name} cannot be decompressed") from None


def import_codecs() -> None:
    """Import zstd and hmac now, so that no background thread has to.

    A child that is forked during an import in another thread would hang on it.
    """
    import hmac  # noqa: F401

    _zstd()


def _zstd() -> Any:
    # Imported late: most hits read no compressed blob, and the import takes longer than their reads.
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def seal(encoding: str, name: str, payload: bytes, keys: Keys) -> bytes:
    """Put the header line, with its checksum and signature, before the payload."""
    prefix = _signed_prefix(encoding, name)
    signature = _signature(keys[0], prefix, payload) if keys else b"-"
    return b"magicache/1 %s %s %s\n%s" % (encoding.encode(), _checksum(prefix, payload), signature, payload)


def _unseal(encoding: str, name: str, stored: bytes, keys: Keys) -> bytes:
    """Check the header line, the checksum and the signature, and return the payload."""
    if len(stored) > size_limit(name):
        raise Damaged(f"{name} is over the size limit")
    header, newline, _ = stored[:MAX_HEADER_BYTES].partition(b"\n")
    words = header.split(b" ")
    if not newline or len(words) != 4 or words[:2] != [b"magicache/1", encoding.encode()]:
        raise Damaged(f"{name} has no valid header")
    prefix, payload = _signed_prefix(encoding, name), stored[len(header) + 1 :]
    if words[2] != _checksum(prefix, payload):
        raise Damaged(f"{name} fails its checksum")
    if keys:
        import hmac

        if not re.fullmatch(rb"[0-9a-f]{64}", words[3]):
            raise Untrusted(f"{name} is not signed")
        if not any(hmac.compare_digest(words[3], _signature(key, prefix, payload)) for key in keys):
            raise Untrusted(f"{name} is not signed by any key in MAGICACHE_SIGNING_KEY")
    return payload


def _signed_prefix(encoding: str, name: str) -> bytes:
    return f"magicache/1 {encoding} {name}\n".encode()


def _checksum(prefix: bytes, payload: bytes) -> bytes:
    checksum = xxhash.xxh3_128(prefix)
    checksum.update(payload)
    return checksum.hexdigest().encode()


def _signature(key: bytes, prefix: bytes, payload: bytes) -> bytes:
    import hmac

    mac = hmac.new(key, prefix, "sha256")
    mac.update(payload)
    return mac.hexdigest().encode()
