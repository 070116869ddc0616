"""End a verb with one line of error, and with one of the exit codes that docs/cli.md lists."""

import click

from magicache.cli.display import plain

FAILED = 1
USAGE = 2
NOT_FOUND = 3
DAMAGED = 4
CANNOT_EXECUTE = 126
NO_SUCH_COMMAND = 127


class Failure(click.ClickException):
    def __init__(self, message: str, code: int = FAILED) -> None:
        super().__init__(plain(message))
        self.exit_code = code  # type: ignore[misc]
