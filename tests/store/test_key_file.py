"""A key file gives the keys that its writer meant, or an error that says what to change."""

import pytest

from magicache.config import Settings
from magicache.errors import ConfigError

FIRST, SECOND, BASE64 = (
    "9f3a1c5e7b2d4f6081a3c5e7092b4d6f",
    "fb1c2d3e4f5a6b7c8d9e0f1a2b3c4d5e",
    "ZHVtbXlkdW1teWR1bW15ZA==",
)


@pytest.fixture
def keys_in(tmp_path):
    def read(text):
        (tmp_path / "keys").write_bytes(text.encode())
        settings = Settings.from_environment({"MAGICACHE_SIGNING_KEY_FILE": str(tmp_path / "keys")})
        return [key.decode() for key in settings.signing_keys]

    return read


@pytest.mark.parametrize("line_end", ["\r\n", ""])
def test_files_from_windows_may_be_joined(keys_in, line_end):
    keys = [FIRST, SECOND, BASE64]
    assert keys_in("".join(f"\ufeff{key}{line_end}" for key in keys)) == keys


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f'"{FIRST}"', "quotes"),
        (f"'{FIRST},{SECOND}'", "quotes"),
        (f"\u201c{FIRST}\u201d", "quotes"),
        (f"MAGICACHE_SIGNING_KEY={FIRST}", "a name"),
        (f'export KEY="{FIRST}"', "a name"),
        (f"magicache_signing_key: {FIRST}", "a name"),
        (f"{FIRST}\u200b", "an invisible character"),
    ],
)
def test_what_is_not_part_of_a_key_is_refused_and_the_key_is_not_shown(keys_in, line, cause):
    with pytest.raises(ConfigError, match=f"line 2 has {cause}") as refusal:
        keys_in(f'# the "team" key\n{line}\n')
    assert FIRST not in str(refusal.value)


def test_a_long_file_is_not_cut_in_the_middle_of_a_key(keys_in):
    with pytest.raises(ConfigError, match="at most"):
        keys_in("#" * (65_536 - 20) + f"\n{FIRST}")
