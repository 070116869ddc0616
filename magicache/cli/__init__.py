"""The `magicache` command: one module for each verb. Imports no torch."""

from typing import Any

import click

from magicache.cli.ls import ls
from magicache.errors import ConfigError, MagicacheError


class _Verbs(click.Group):
    """Turns our errors into one line: exit code 2 for a wrong setting, 1 for a store that cannot be used."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (MagicacheError, OSError) as error:
            failure = _BadSetting if isinstance(error, ConfigError) else click.ClickException
            raise failure(str(error)) from None


class _BadSetting(click.ClickException):
    exit_code = 2


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="magicache")
def main() -> None:
    """Look into magicache's store of compiled PyTorch code (MAGICACHE_DIR)."""


main.add_command(ls)
