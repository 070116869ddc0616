"""Use Redis or Valkey as the remote.

The records of a key are the fields of one hash, and a second hash says when each was written. A blob is one list of
parts, so that it may pass the limit on a single value and is still evicted whole.

Reads use no transaction: a Redis up to 7.2 that is out of memory refuses every command inside MULTI.
"""

from __future__ import annotations

import codecs
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.retry import Retry

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import format
from magicache.store.remote.backend import CLIENT_TIMEOUT, Listed, Progress

_PREFIX = f"magicache:{format.VERSION_FOLDER}/"
_PART_BYTES = 2 << 20
_ABANDONED_SECONDS = 3600
_PIPELINE_LENGTH = 256

# An empty string stands for no lease.
_SWAP_LEASE = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end
return 1
"""
_FINISH_UPLOAD = "redis.call('RENAME', KEYS[1], KEYS[2]) return redis.call('PERSIST', KEYS[2])"
_BLOB_SIZE = """
local last = redis.call('LINDEX', KEYS[1], -1)
return last and (redis.call('LLEN', KEYS[1]) - 1) * ARGV[1] + #last or 0
"""


class RedisBackend:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.remote
        self._node: Any = redis.Redis.from_url(self._url, **_client_options())
        # Connecting imports modules. A child forked while a background thread did so would wait for them for ever.
        self._node.connection_pool.make_connection()
        codecs.lookup("idna")

    @functools.cached_property
    def _client(self) -> Any:
        try:
            self._node.execute_command("CLUSTER", "SLOTS")
        except redis.ResponseError:  # cluster support is off, or this user may not ask
            return self._node
        return redis.RedisCluster.from_url(self._url, **_client_options())

    def _transaction(self) -> Any:
        return self._client.pipeline(transaction=True)

    def _pipeline(self) -> Any:
        return self._client.pipeline(transaction=False)

    def get(self, name: str, progress: Progress) -> bytes | None:
        if name.startswith("variants/"):
            return self._client.hget(*_hash_and_field(name))
        if not name.startswith("blobs/"):
            return self._client.get(_PREFIX + name)
        parts: list[bytes] = []
        while (part := self._client.lindex(_PREFIX + name, len(parts))) is not None:
            if len(part) > _PART_BYTES or len(parts) * _PART_BYTES + len(part) > format.size_limit(name):
                raise Damaged(f"{name} is over the size limit")
            progress(len(part))
            parts.append(part)
            if len(part) < _PART_BYTES:
                return b"".join(parts)
        # Its last part was a full one, or it has just been evicted.
        return b"".join(parts) if parts and self._client.lindex(_PREFIX + name, -1) == parts[-1] else None

    def put(self, name: str, data: bytes) -> None:
        if name.startswith("variants/"):
            records, variant_id = _hash_and_field(name)
            self._pipeline().hset(records, variant_id, data).hset(
                _write_times_key(records), variant_id, time.time()
            ).execute()
        elif len(data) <= _PART_BYTES:
            transaction = self._transaction()
            transaction.delete(_PREFIX + name)
            transaction.rpush(_PREFIX + name, data).execute()
        else:
            temporary = f"{_PREFIX}tmp/{os.urandom(16).hex()}{{{_PREFIX}{name}}}"  # in a cluster, in the blob's slot
            for position, start in enumerate(range(0, len(data), _PART_BYTES), 1):
                part = memoryview(data)[start : start + _PART_BYTES]
                count, _ = self._transaction().rpush(temporary, part).expire(temporary, _ABANDONED_SECONDS).execute()
                if count != position:
                    self._client.delete(temporary)
                    raise OSError("the server evicted a blob while it was being uploaded")
            self._client.eval(_FINISH_UPLOAD, 2, temporary, _PREFIX + name)

    def has_blob(self, name: str) -> bool:
        return bool(self._client.llen(_PREFIX + name))

    def delete(self, name: str) -> None:
        if name.startswith("variants/"):
            records, variant_id = _hash_and_field(name)
            self._pipeline().hdel(records, variant_id).hdel(_write_times_key(records), variant_id).execute()
        else:
            self._client.delete(_PREFIX + name)

    def ids(self, key: str) -> dict[str, float]:
        records = _PREFIX + format.key_folder(key)
        ids, times = self._pipeline().hkeys(records).hgetall(_write_times_key(records)).execute(raise_on_error=False)
        if isinstance(ids, Exception):
            raise ids
        found = {field.decode("latin-1"): 0.0 for field in ids}
        with suppress(AttributeError, ValueError):  # the times are only a hint, and an ACL may refuse them
            found |= {name: float(times.get(name.encode("latin-1"), 0)) for name in found}
        return found

    def list_all(self) -> dict[str, Listed]:
        listed = {}
        for folder, records in self._for_each("variants/", lambda pipeline, key: pipeline.hgetall(key)):
            for field, stored in records.items():
                listed[f"{folder}/{field.decode('latin-1')}"] = Listed(len(stored), xxhash.xxh3_64_intdigest(stored))

        def ask_size(pipeline: Any, key: str) -> None:
            pipeline.execute_command("EVAL", _BLOB_SIZE, 1, key, _PART_BYTES)

        return listed | {name: Listed(size) for name, size in self._for_each("blobs/", ask_size) if size}

    def _for_each(self, folder: str, ask: Callable[[Any, str], object]) -> Iterator[tuple[str, Any]]:
        """Send one command for each name under `folder`, in pipelines, and yield the names with their answers."""
        names = self._scan(folder)
        for start in range(0, len(names), _PIPELINE_LENGTH):
            batch, pipeline = names[start : start + _PIPELINE_LENGTH], self._pipeline()
            for name in batch:
                ask(pipeline, _PREFIX + name)
            yield from zip(batch, pipeline.execute(), strict=True)

    def _scan(self, folder: str) -> list[str]:
        names = self._client.scan_iter(match=f"{_PREFIX}{folder}*", count=1000)
        return sorted({name.decode("latin-1").removeprefix(_PREFIX) for name in names})

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        return bool(
            self._client.eval(_SWAP_LEASE, 1, _PREFIX + name, old or b"", new or b"", max(1, int(seconds * 1000)))
        )


def _client_options() -> dict[str, Any]:
    retry = Retry(NoBackoff(), 1)  # for a connection that went stale during a long compile
    return {"protocol": 2, "socket_timeout": CLIENT_TIMEOUT, "socket_connect_timeout": CLIENT_TIMEOUT, "retry": retry}


def _write_times_key(records: str) -> str:
    return records.replace("/variants/", "/written/")


def _hash_and_field(name: str) -> tuple[str, str]:
    folder, _, variant_id = name.rpartition("/")
    return _PREFIX + folder, variant_id
