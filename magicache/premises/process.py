"""Settings of the whole process that libraries read for untraced code, where no instruction shows the read."""

from __future__ import annotations

import codecs
import locale
import sys
import warnings

from magicache.keys.values import outline
from magicache.torch_compat.private import TENSOR_PRINTING


def print_options() -> str:
    """As from `torch.set_printoptions` and numpy's."""
    of_numpy = sys.modules["numpy"].get_printoptions() if "numpy" in sys.modules else {}
    formatters = of_numpy.pop("formatter", None) or {}
    return str([outline(item) for options in (vars(TENSOR_PRINTING), of_numpy, formatters) for item in options.items()])


def locale_settings() -> str:
    numbers = locale.localeconv()
    encoding = codecs.lookup(locale.getpreferredencoding(do_setlocale=False)).name
    return str([encoding, numbers["decimal_point"], numbers["thousands_sep"], numbers["grouping"]])


def warning_errors() -> str:
    """Only a warning that is raised can change what the code does next."""
    return str([entry for entry in warnings.filters if entry[0] == "error"])
