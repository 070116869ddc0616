"""Find an object store's credentials where its own tools keep them, and ask the machine only with consent."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from magicache.errors import ConfigError

_AZURE = {
    "account_key": "STORAGE_ACCOUNT_KEY STORAGE_ACCESS_KEY STORAGE_MASTER_KEY",
    "sas_key": "STORAGE_SAS_KEY STORAGE_SAS_TOKEN",
    "token": "STORAGE_TOKEN",
    "client_id": "STORAGE_CLIENT_ID CLIENT_ID",
    "client_secret": "STORAGE_CLIENT_SECRET CLIENT_SECRET",
    "tenant_id": "STORAGE_TENANT_ID STORAGE_AUTHORITY_ID TENANT_ID AUTHORITY_ID",
}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# Sets of obstore's options, each of which keeps it from asking the machine.
_ENOUGH = {
    "s3": "skip_signature access_key_id+secret_access_key web_identity_token_file+role_arn",
    "gs": "skip_signature service_account service_account_path service_account_key",
    "az": "skip_signature account_key sas_key token use_azure_cli client_id+client_secret+tenant_id"
    " client_id+federated_token_file+tenant_id",
}
_USUAL = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ALIASES = {"access_key": "account_key", "master_key": "account_key", "sas_token": "sas_key", "bearer_token": "token"}
_ENDPOINTS = ("endpoint", "endpoint_url", "endpoint_url_s3")

CredentialSearch = Callable[[], Any]  # looks for credentials, and gives what obstore takes as its `credential_provider`


def finder(url: str, config: dict[str, str], may_ask_the_machine: bool) -> Callable[[], dict[str, Any]]:
    """What finds obstore's options, given those in the URL. It raises ConfigError if there are no credentials.

    Finding them may run a program or ask a server, so it is left to a background thread. The libraries are imported
    here, since a child forked while another thread imports one would hang on it.
    """
    scheme = url.partition(":")[0]
    has_credentials = any(
        all(_is_given(scheme, option, config) for option in enough.split("+")) for enough in _ENOUGH[scheme].split()
    )
    provider: CredentialSearch | None = None
    if scheme == "s3":
        provider = _of_aws_files(config, has_credentials)
    elif scheme == "gs" and not has_credentials:
        provider = _of_gcloud(config)

    def find() -> dict[str, Any]:
        found = provider() if provider else None
        if not (found or has_credentials or may_ask_the_machine):
            raise ConfigError(
                f"no credentials: {_USUAL[scheme]}; or MAGICACHE_INSTANCE_CREDENTIALS=1 to use the machine's own"
            )
        return {"config": config, "credential_provider": found} if found else {"config": config}

    return find


def _is_given(scheme: str, option: str, config: dict[str, str]) -> bool:
    """Only the variables that obstore documents count. With any other, it would go on to ask the machine."""
    prefix = _PREFIXES[scheme]
    names = _AZURE[option].split() if scheme == "az" and option in _AZURE else [option.upper()]
    short = {name.lower().removeprefix(prefix.lower()).removeprefix("storage_"): text for name, text in config.items()}
    values = [text for name, text in short.items() if _ALIASES.get(name, name) == option]
    values += [os.environ.get(prefix + name, "") for name in names]
    return any(value.lower() not in ("", "0", "false", "no", "n", "off") for value in values)


def _of_aws_files(config: dict[str, str], has_credentials: bool) -> CredentialSearch | None:
    """Profiles with keys, SSO, a role or a `credential_process`. Adds the profile's endpoint to `config`."""
    names = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    paths = (Path(os.path.expanduser(os.environ.get(name, usual))) for name, usual in names.items())
    files = [path for path in paths if os.access(path, os.R_OK)]
    needs_endpoint = not any(_is_given("s3", option, config) for option in _ENDPOINTS)
    needs_endpoint = needs_endpoint and any(b"endpoint_url" in path.read_bytes() for path in files)
    if not files or (has_credentials and not needs_endpoint):  # the imports take longer than a hit
        return None
    import boto3
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.get_session()
    endpoint = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
    if endpoint and needs_endpoint and not session.get_config_variable("ignore_configured_endpoint_urls"):
        config["endpoint"] = endpoint

    def provider() -> Any:
        for of_the_machine in ("container-role", "iam-role"):
            session.get_component("credential_provider").remove(of_the_machine)
        # With no time to live, obstore asks for each request, and botocore knows when to renew them.
        ttl = timedelta(0)
        return session.get_credentials() and Boto3CredentialProvider(boto3.Session(botocore_session=session), ttl=ttl)

    return None if has_credentials else provider


def _of_gcloud(config: dict[str, str]) -> CredentialSearch | None:
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = (config.pop(name, "") for name in ("application_credentials", "google_application_credentials"))
    path = max(named) or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not (path or os.path.exists(path := os.path.join(folder, "application_default_credentials.json"))):
        return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    return lambda: GoogleCredentialProvider(google.auth.load_credentials_from_file(path, scopes)[0])
