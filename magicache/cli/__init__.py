"""Define the `magicache` command, which imports a verb's module only when it is used, and never imports torch."""

import gc
import importlib
import io
import sys
from typing import Any

import click

from magicache import __version__
from magicache.cli import failures
from magicache.errors import ConfigError, Damaged, MagicacheError

# Each verb with its module, in the order in which `--help` lists them.
_MODULE_OF_VERB = {
    **{verb: verb for verb in ("ls", "show", "runs", "calls", "explain", "diff", "stats", "verify")},
    **dict.fromkeys(("prune", "rm", "clear"), "removing"),
    **dict.fromkeys(("export", "import"), "bundles"),
    **dict.fromkeys(("push", "pull"), "copying"),
    **{verb: verb for verb in ("run", "compare", "doctor")},
}


class _Verbs(click.Group):
    """Imports only the verb that is asked for, and turns our errors into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_VERB)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF_VERB:
            return None
        module = importlib.import_module(f"magicache.cli.{_MODULE_OF_VERB[cmd_name]}")
        return getattr(module, "import_" if cmd_name == "import" else cmd_name)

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
