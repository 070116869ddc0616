"""The `magicache` command: one module for each verb. Imports no torch."""

import gc
import importlib
import io
import sys
from typing import Any

import click

from magicache import __version__
from magicache.cli import failures
from magicache.errors import ConfigError, Damaged, MagicacheError

_VERBS = (
    *("ls", "show", "explain", "diff", "stats"),
    *("verify", "prune", "rm", "clear"),
    *("export", "import", "push", "pull"),
    *("run", "compare", "doctor"),
)


class _Verbs(click.Group):
    """Imports only the verb that is asked for, and turns our errors into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            return None
        name = "import_" if cmd_name == "import" else cmd_name
        module = "copying" if name in ("push", "pull") else name
        return getattr(importlib.import_module(f"magicache.cli.{module}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # not every locale can print an arrow
        gc.set_threshold(100_000)  # reading a large store makes many objects, and no garbage
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except ConfigError as error:
            raise failures.Failure(str(error), failures.USAGE) from None
        except Damaged as error:
            raise failures.Failure(f"{error}; `magicache verify` checks the whole store", failures.DAMAGED) from None
        except (MagicacheError, OSError) as error:
            raise failures.Failure(str(error)) from None


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="magicache", message="%(prog)s %(version)s")
def main() -> None:
    """See what compiled PyTorch code is cached in MAGICACHE_DIR, and why something missed."""
