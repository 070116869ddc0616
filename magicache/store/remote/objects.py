"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import parse_qsl

from obstore import exceptions, store

from magicache.config import Settings
from magicache.errors import Damaged, MagicacheError
from magicache.store import format
from magicache.store.remote import credentials
from magicache.store.remote.backend import CLIENT_TIMEOUT, Progress

_ABSENT = (FileNotFoundError, exceptions.NotFoundError)
_LOST_RACE = (*_ABSENT, exceptions.AlreadyExistsError, exceptions.PreconditionError)


class ObjectBackend:
    _user: ClassVar[int | None] = None  # the process that started obstore's threads

    def __init__(self, settings: Settings) -> None:
        if ObjectBackend._user not in (None, os.getpid()):
            raise MagicacheError("its client would hang in a forked child; start workers with `spawn` to use it")
        ObjectBackend._user = os.getpid()
        url, _, query = settings.remote.partition("?")
        config = dict(parse_qsl(query))
        options = credentials.options_for(url.partition(":")[0], config, settings.instance_credentials)
        options["config"] = config
        options["client_options"] = {
            "allow_http": True,  # only an endpoint that the user spelt with http:// is affected
            "timeout": timedelta(seconds=10 * CLIENT_TIMEOUT),
            "read_timeout": timedelta(seconds=CLIENT_TIMEOUT),
        }
        # A call waits for a read. Writes back off as the providers ask: GCS takes one a second for each name.
        self._store: Any = store.from_url(url, **options, retry_config=_retries(2, first=0.02, longest=0.1))
        self._writer: Any = store.from_url(url, **options, retry_config=_retries(6, first=1, longest=8))

    def get(self, name: str, progress: Progress) -> bytes | None:
        try:
            response = self._store.get(_path(name))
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
        self._writer.put(_path(name), data, use_multipart=False)  # a killed multipart upload is billed for ever

    def delete(self, name: str) -> None:
        with suppress(*_ABSENT):
            self._writer.delete(_path(name))

    def ids(self, key: str) -> list[str]:
        return [item["path"].rpartition("/")[2] for item in self._store.list(_path(format.key_folder(key))).collect()]

    def sizes(self) -> dict[str, int]:
        items = (item for folder in ("variants", "blobs") for item in self._store.list(_path(folder)).collect())
        return {"/".join(item["path"].split("/")[-3:]): item["size"] for item in items}

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        try:
            mode: Any = "create"
            if old is not None:
                response = self._store.get(_path(name))
                mode = {field: response.meta[field] for field in ("e_tag", "version") if response.meta[field]}
                if response.meta["size"] != len(old) or bytes(response.bytes()) != old:
                    return False
            if new is None:
                # There is no conditional delete. At worst this ends a lease taken over a moment ago.
                self._writer.delete(_path(name))
            else:
                self._store.put(_path(name), new, mode=mode)
        except _LOST_RACE:
            return False
        return True


def _retries(count: int, first: float, longest: float) -> Any:
    backoff = {"init_backoff": timedelta(seconds=first), "max_backoff": timedelta(seconds=longest), "base": 2}
    return {"max_retries": count, "backoff": backoff, "retry_timeout": timedelta(seconds=CLIENT_TIMEOUT)}


def _path(name: str) -> str:
    return f"{format.VERSION_FOLDER}/{name}"
