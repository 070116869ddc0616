"""Find an object store's credentials where its own tools keep them, and ask the machine only with consent."""

from __future__ import annotations

import os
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


def options_for(scheme: str, config: dict[str, str], may_ask_the_machine: bool) -> dict[str, Any]:
    """What obstore needs besides `config`, the options in the URL. Raises ConfigError if there are no credentials."""
    if any(
        all(_is_given(scheme, option, config) for option in enough.split("+")) for enough in _ENOUGH[scheme].split()
    ):
        return {}
    provider = _of_aws_files() if scheme == "s3" else _of_gcloud(config) if scheme == "gs" else None
    if provider is None and not may_ask_the_machine:
        raise ConfigError(
            f"no credentials: {_USUAL[scheme]}; or MAGICACHE_INSTANCE_CREDENTIALS=1 to use the machine's own"
        )
    return {"credential_provider": provider} if provider else {}


def _is_given(scheme: str, option: str, config: dict[str, str]) -> bool:
    """Only the variables that obstore documents count. With any other, it would go on to ask the machine."""
    prefix = _PREFIXES[scheme]
    names = _AZURE[option].split() if scheme == "az" and option in _AZURE else [option.upper()]
    short = {name.lower().removeprefix(prefix.lower()).removeprefix("storage_"): text for name, text in config.items()}
    values = [text for name, text in short.items() if _ALIASES.get(name, name) == option]
    values += [os.environ.get(prefix + name, "") for name in names]
    return any(value.lower() not in ("", "0", "false", "no", "n", "off") for value in values)


def _of_aws_files() -> Any:
    """Profiles with keys, SSO, a role or a `credential_process`."""
    paths = (("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config"))
    if not any(os.path.exists(os.path.expanduser(os.environ.get(name, usual))) for name, usual in paths):
        return None
    import boto3
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.get_session()
    for of_the_machine in ("container-role", "iam-role"):
        session.get_component("credential_provider").remove(of_the_machine)
    return Boto3CredentialProvider(boto3.Session(botocore_session=session)) if session.get_credentials() else None


def _of_gcloud(config: dict[str, str]) -> Any:
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = (config.pop(name, "") for name in ("application_credentials", "google_application_credentials"))
    path = max(named) or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not (path or os.path.exists(path := os.path.join(folder, "application_default_credentials.json"))):
        return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    credentials, _ = google.auth.load_credentials_from_file(path, ["https://www.googleapis.com/auth/cloud-platform"])
    return GoogleCredentialProvider(credentials)
