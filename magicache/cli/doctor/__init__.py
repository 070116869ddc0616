"""`magicache doctor`: show each setting, and check that the cache can work here."""

import os
import sys
from typing import Any

import click

from magicache import config
from magicache.cli import display, failures
from magicache.cli.doctor.checks import CHECKS
from magicache.cli.doctor.device import check_device
from magicache.config import Settings
from magicache.errors import ConfigError, MagicacheError
from magicache.policy import Policy
from magicache.store.remote.redact import public_url


@click.command()
@click.option("--device", help="Also store, load and compare a small model on this device, such as cuda or cpu.")
@display.json_option
def doctor(device: str | None, as_json: bool) -> None:
    """Show the settings, and check that the cache can work."""
    given = config.review(os.environ)
    wrong = {name: error for name, error in given.items() if isinstance(error, ConfigError)}
    results = [("settings", "fail", str(error)) for error in wrong.values()]
    usable = {name: value for name, value in os.environ.items() if name not in wrong}
    try:
        settings = Settings.from_environment(usable)
        checks = {name: check for name, check in CHECKS.items() if name != "remote" or "MAGICACHE_REMOTE" not in wrong}
    except ConfigError as error:  # a conflict between settings; those are all about the remote or the keys
        results.append(("settings", "fail", str(error)))
        settings = Settings.from_environment(usable | {"MAGICACHE_REMOTE": "", "MAGICACHE_SIGNING_KEY_FILE": ""})
        checks = {name: check for name, check in CHECKS.items() if name != "remote"}
    if not Policy.of(settings).is_cached:
        results.append(("settings", "warn", f"MAGICACHE_MODE is {settings.mode}, so nothing is cached"))
    if device:
        checks["device"] = lambda settings: check_device(device.strip().lower())
    for name, check in checks.items():
        try:
            results.append((name, *check(settings)))
        except (MagicacheError, OSError, ImportError) as error:
            results.append((name, "fail", str(error)))

    defaults = vars(Settings()) | {"log": "warning", "remote_mode": "readwrite"}
    rows = [
        (name, _format_setting(field, given.get(name, defaults[field])), "environment" if name in given else "default")
        for name, field in config.variables().items()
    ]
    if as_json:
        shown = {name: {"value": value, "from": origin} for name, value, origin in rows}
        found = [{"name": name, "status": status, "message": text} for name, status, text in results]
        display.print_json({"settings": shown, "checks": found})
    else:
        display.table(("SETTING", "VALUE", "FROM"), rows, fold=["VALUE"])
        display.line()
        display.fields(((f"{status:4}  {name}", text) for name, status, text in results), indent=0)
    sys.exit(failures.FAILED if any(status == "fail" for _, status, _ in results) else 0)


def _format_setting(field: str, value: Any) -> str:
    """Format a setting's value, without any key or password."""
    if isinstance(value, ConfigError):
        return "not valid"
    if isinstance(value, bool):
        return "on" if value else "off"
    if not value:
        return "none"
    if field == "signing_keys":
        return display.count(len(value), "key")
    if field == "remote":
        return public_url(value)
    if field == "max_size":
        return display.size(value)
    if isinstance(value, float):
        return f"{value:g} s"
    return value.lower() if field == "log" else value
