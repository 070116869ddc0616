"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import parse_qsl

from obstore import exceptions, store

from magicache.config import Settings
from magicache.errors import ConfigError, Damaged, MagicacheError
from magicache.store import format
from magicache.store.remote.backend import CLIENT_TIMEOUT, Progress

_ABSENT = (FileNotFoundError, exceptions.NotFoundError)
_LOST_RACE = (*_ABSENT, exceptions.AlreadyExistsError, exceptions.PreconditionError)

# scheme -> sets of obstore's options, each of which keeps it from asking the machine for credentials
_CREDENTIALS = {
    "s3": "skip_signature access_key_id+secret_access_key web_identity_token_file+role_arn",
    "gs": "skip_signature application_credentials service_account service_account_path service_account_key",
    "az": "skip_signature account_key access_key sas_key sas_token token use_azure_cli"
    " client_id+client_secret+tenant_id client_id+federated_token_file+tenant_id",
}
_VARIABLE_PREFIX = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_USUAL = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_KEY",
}


class ObjectBackend:
    _user: ClassVar[int | None] = None  # the process that started obstore's threads

    def __init__(self, settings: Settings) -> None:
        if ObjectBackend._user not in (None, os.getpid()):
            raise MagicacheError("its client would hang in a forked child; start workers with `spawn` to use it")
        ObjectBackend._user = os.getpid()
        url, _, query = settings.remote.partition("?")
        scheme = url.partition(":")[0]
        options: dict[str, Any] = {
            "config": dict(parse_qsl(query)),
            "client_options": {
                "allow_http": True,  # only an endpoint that the user spelt with http:// is affected
                "timeout": timedelta(seconds=10 * CLIENT_TIMEOUT),
                "read_timeout": timedelta(seconds=CLIENT_TIMEOUT),
            },
            "retry_config": {
                "max_retries": 2,
                "backoff": {"init_backoff": timedelta(seconds=0.02), "max_backoff": timedelta(seconds=0.1), "base": 2},
                "retry_timeout": timedelta(seconds=CLIENT_TIMEOUT),
            },
        }
        if not (settings.instance_credentials or _has_credentials(scheme, options["config"])):
            raise ConfigError(
                f"no credentials: set {_USUAL[scheme]}, or MAGICACHE_INSTANCE_CREDENTIALS=1 to use the machine's own"
            )
        self._store: Any = store.from_url(url, **options)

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
        self._store.put(_path(name), data, use_multipart=False)  # a killed multipart upload is billed for ever

    def delete(self, name: str) -> None:
        with suppress(*_ABSENT):
            self._store.delete(_path(name))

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
                self._store.delete(_path(name))
            else:
                self._store.put(_path(name), new, mode=mode)
        except _LOST_RACE:
            return False
        return True


def _path(name: str) -> str:
    return f"{format.VERSION_FOLDER}/{name}"


def _has_credentials(scheme: str, config: dict[str, str]) -> bool:
    prefix = _VARIABLE_PREFIX[scheme]
    options = {name: value for name, value in os.environ.items() if name.startswith(prefix)} | config
    given = {
        name.lower().removeprefix(prefix.lower()).removeprefix("storage_")
        for name, value in options.items()
        if value.lower() not in ("", "0", "false", "no", "n", "off")
    }
    return any(given.issuperset(enough.split("+")) for enough in _CREDENTIALS[scheme].split())
