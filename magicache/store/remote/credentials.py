"""Find an object store's credentials where its own tools keep them, and ask the machine only with consent."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from magicache.errors import ConfigError

_AZURE_VARIABLES = {
    "account_key": "STORAGE_ACCOUNT_KEY STORAGE_ACCESS_KEY STORAGE_MASTER_KEY",
    "sas_key": "STORAGE_SAS_KEY STORAGE_SAS_TOKEN",
    "token": "STORAGE_TOKEN",
    "client_id": "STORAGE_CLIENT_ID CLIENT_ID",
    "client_secret": "STORAGE_CLIENT_SECRET CLIENT_SECRET",
    "tenant_id": "STORAGE_TENANT_ID STORAGE_AUTHORITY_ID TENANT_ID AUTHORITY_ID",
}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# Sets of obstore's options, each of which keeps it from asking the machine.
_SUFFICIENT_OPTIONS = {
    "s3": "access_key_id+secret_access_key web_identity_token_file+role_arn",
    "gs": "service_account service_account_path service_account_key",
    "az": "account_key sas_key token use_azure_cli client_id+client_secret+tenant_id"
    " client_id+federated_token_file+tenant_id",
}
_HOW_TO_LOG_IN = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ALIASES = {"access_key": "account_key", "master_key": "account_key", "sas_token": "sas_key", "bearer_token": "token"}
_ENDPOINT_OPTIONS = ("endpoint", "endpoint_url", "endpoint_url_s3")
_REGION_OPTIONS = ("region", "default_region")
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}

CredentialSearch = Callable[[], Any]  # looks for credentials, and gives what obstore takes as its `credential_provider`


def options_finder(url: str, config: dict[str, str], may_ask_the_machine: bool) -> Callable[[], dict[str, Any]]:
    """Return a function that completes the URL's options for obstore, and raises ConfigError without credentials.

    Finding them may run a program or ask a server, so it is left to a background thread. The libraries are imported
    here, since a child forked while another thread imports one would hang on it.
    """
    scheme = url.partition(":")[0]
    option_sets = [names.split("+") for names in _SUFFICIENT_OPTIONS[scheme].split()]
    has_credentials = any(all(_is_given(scheme, name, config) for name in names) for names in option_sets)
    is_anonymous = _is_given(scheme, "skip_signature", config)
    search: CredentialSearch | None = None
    if scheme == "s3":
        search = _read_aws_profile(config, needs_credentials=not (has_credentials or is_anonymous))
    elif scheme == "gs" and not has_credentials:
        if not is_anonymous:
            search = _read_gcloud_credentials(config)
        elif not may_ask_the_machine:
            search = _empty_google_token

    def find() -> dict[str, Any]:
        if provider := search and search():
            return {"config": config, "credential_provider": provider}
        if has_credentials or is_anonymous or may_ask_the_machine:
            return {"config": config}
        advice = f"{_HOW_TO_LOG_IN[scheme]}; or MAGICACHE_INSTANCE_CREDENTIALS=1 to use the machine's own"
        raise ConfigError(f"no credentials: {advice}")

    return find


def _is_given(scheme: str, option: str, config: dict[str, str]) -> bool:
    """Say whether the URL or the environment sets one of obstore's options.

    Only the variables that obstore documents count. With any other, it would go on to ask the machine.
    """
    prefix = _PREFIXES[scheme]
    variables = _AZURE_VARIABLES.get(option, option.upper()) if scheme == "az" else option.upper()
    values = [os.environ.get(prefix + name, "") for name in variables.split()]
    for name, value in config.items():
        short_name = name.lower().removeprefix(prefix.lower()).removeprefix("storage_")
        if _ALIASES.get(short_name, short_name) == option:
            values.append(value)
    return any(value.lower() not in ("", "0", "false", "no", "n", "off") for value in values)


def _read_aws_profile(config: dict[str, str], *, needs_credentials: bool) -> CredentialSearch | None:
    """Add the profile's endpoint and region to `config` where nothing else sets them, as the AWS tools do.

    If credentials are needed, return the search for those of the profile: keys, SSO, a role or a `credential_process`.
    """
    paths = [os.path.expanduser(os.environ.get(variable, default)) for variable, default in _AWS_FILES.items()]
    texts = [Path(path).read_bytes() for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]

    def may_supply(setting: bytes, options: tuple[str, ...]) -> bool:
        is_set = any(_is_given("s3", option, config) for option in options)
        return not is_set and any(setting in text.lower() for text in texts)

    needs_endpoint = may_supply(b"endpoint_url", _ENDPOINT_OPTIONS)
    needs_region = may_supply(b"region", _REGION_OPTIONS)
    if not (texts and (needs_credentials or needs_endpoint or needs_region)):
        return None  # the imports take longer than a hit
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider

    session = botocore.session.get_session()
    if needs_endpoint and not session.get_config_variable("ignore_configured_endpoint_urls"):
        endpoints = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
        if endpoint := endpoints.provide():
            config["endpoint"] = endpoint
    if needs_region and (region := session.get_scoped_config().get("region")):
        config["region"] = region
    if not needs_credentials:
        return None
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    def search() -> Any:
        for of_the_machine in ("container-role", "iam-role"):
            session.get_component("credential_provider").remove(of_the_machine)
        if not session.get_credentials():
            return None
        # With no time to live, obstore asks for each request, and botocore knows when to renew them.
        provider = Boto3CredentialProvider(boto3.Session(botocore_session=session), ttl=timedelta(0))
        provider.config = {}  # it holds the profile's region, which would override that of AWS_REGION
        return provider

    return search


def _empty_google_token() -> Any:
    """Return a provider of no token. To write, obstore would ask the machine for one despite `skip_signature`."""
    return lambda: {"token": "", "expires_at": None}


def _read_gcloud_credentials(config: dict[str, str]) -> CredentialSearch | None:
    """Return the search for Google's application default credentials, if there is a file of them."""
    in_url = [config.pop(name, "") for name in ("application_credentials", "google_application_credentials")]
    path = max(in_url) or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not path:
        folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
        path = os.path.join(folder, "application_default_credentials.json")
        if not os.path.exists(path):
            return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    return lambda: GoogleCredentialProvider(google.auth.load_credentials_from_file(path, scopes)[0])
