"""Use S3, Google Cloud Storage or Azure Blob Storage as the remote, through obstore."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar, Literal
from urllib.parse import parse_qsl

import xxhash
from obstore import exceptions, store

from magicache.config import Settings
from magicache.errors import Damaged, MagicacheError
from magicache.store import format
from magicache.store.remote import credentials
from magicache.store.remote.backend import CLIENT_TIMEOUT, Listed, Progress, Throttled

_ABSENT = (FileNotFoundError, exceptions.NotFoundError)
_LOST_RACE = (*_ABSENT, exceptions.AlreadyExistsError, exceptions.PreconditionError)
# How GCS, S3 and Azure say that a name is written too often. obstore has no exception for it.
_SLOW_DOWN = re.compile(r"429 Too Many Requests|<Code>(SlowDown|ServerBusy)</Code>")


class ObjectBackend:
    _owner_pid: ClassVar[int | None] = None  # the process that started obstore's threads

    def __init__(self, settings: Settings) -> None:
        if ObjectBackend._owner_pid not in (None, os.getpid()):
            raise MagicacheError("its client would hang in a forked child; start workers with `spawn` to use it")
        ObjectBackend._owner_pid = os.getpid()
        self._url, _, query = settings.remote.partition("?")
        config = dict(parse_qsl(query))
        self._find_options = credentials.options_finder(self._url, config, settings.instance_credentials)
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()

    def _client(self, kind: Literal["quick", "patient"]) -> Any:
        """Return the client that retries quickly or patiently.

        The first request makes the clients, so that its time budget covers the search for credentials.
        """
        with self._lock:
            self._clients = self._clients or self._make_clients()
        return self._clients[kind]

    def _make_clients(self) -> dict[str, Any]:
        options = self._find_options()
        options["client_options"] = {
            "allow_http": True,  # only an endpoint that the user spelt with http:// is affected
            "timeout": timedelta(seconds=10 * CLIENT_TIMEOUT),
            "read_timeout": timedelta(seconds=CLIENT_TIMEOUT),
        }
        # A call waits for a read. Writes back off as the providers ask: GCS takes one a second for each name.
        retries = {"quick": _retry_config(2, first=0.02, longest=0.1), "patient": _retry_config(6, first=1, longest=8)}
        return {name: store.from_url(self._url, **options, retry_config=config) for name, config in retries.items()}

    def get(self, name: str, progress: Progress) -> bytes | None:
        client = self._client("quick")
        try:
            response = client.get(_path(name))
        except _ABSENT:
            return None
        if response.meta["size"] > format.size_limit(name):
            raise Damaged(f"{name} is over the size limit")
        chunks = []
        for chunk in response.stream(min_chunk_size=1 << 18):
            chunks.append(chunk)
            progress(len(chunk))
        return b"".join(chunks)

    def put(self, name: str, data: bytes) -> None:
        # A killed multipart upload is billed for ever.
        self._client("patient").put(_path(name), data, use_multipart=False)

    def has_blob(self, name: str) -> bool:
        try:
            self._client("patient").head(_path(name))
        except _ABSENT:
            return False
        return True

    def delete(self, name: str) -> None:
        with suppress(*_ABSENT):
            self._client("patient").delete(_path(name))

    def ids(self, key: str) -> dict[str, float]:
        items = self._client("quick").list(_path(format.key_folder(key))).collect()
        return {item["path"].rpartition("/")[2]: item["last_modified"].timestamp() for item in items}

    def list_all(self) -> dict[str, Listed]:
        listed = {}
        for folder in ("variants", "blobs"):
            for page in self._client("quick").list(_path(folder), chunk_size=1000):
                for item in page:
                    name = "/".join(item["path"].split("/")[-3:])
                    version = xxhash.xxh3_64_intdigest(item["e_tag"].encode()) if item["e_tag"] else 0
                    listed[name] = Listed(item["size"], version)
        return listed

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        try:
            mode: Any = "create"
            if old is not None:
                response = self._client("quick").get(_path(name))
                mode = {field: response.meta[field] for field in ("e_tag", "version") if response.meta[field]}
                if response.meta["size"] != len(old) or bytes(response.bytes()) != old:
                    return False
            if new is None:
                # There is no conditional delete. At worst this ends a lease taken over a moment ago.
                self._client("patient").delete(_path(name))
            else:
                self._client("quick").put(_path(name), new, mode=mode)
        except _LOST_RACE:
            return False
        except exceptions.GenericError as error:
            if _SLOW_DOWN.search(str(error)):
                raise Throttled(str(error)) from None
            raise
        return True


def _retry_config(count: int, first: float, longest: float) -> Any:
    backoff = {"init_backoff": timedelta(seconds=first), "max_backoff": timedelta(seconds=longest), "base": 2}
    return {"max_retries": count, "backoff": backoff, "retry_timeout": timedelta(seconds=CLIENT_TIMEOUT)}


def _path(name: str) -> str:
    return f"{format.VERSION_FOLDER}/{name}"
