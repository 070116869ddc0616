import importlib.util
import os

import pytest

from magicache import errors
from magicache.config import Settings
from magicache.errors import ConfigError

KEY, OTHER_KEY = "dummy-signing-key-one", "dummy-signing-key-two"


def read(**settings):
    return Settings.from_environment({f"MAGICACHE_{name.upper()}": value for name, value in settings.items()})


def test_defaults_and_empty_values(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    settings = read()
    assert (settings.aot, settings.mode, settings.on_miss, settings.max_size) == (False, "readwrite", "compile", 10**10)
    assert settings.dir.startswith(str(tmp_path)) and settings.dir.endswith("magicache")
    assert {settings, read(dir="", mode=" ", remote='""')} == {settings}


@pytest.mark.parametrize(("text", "value"), [("1", True), (" ON ", True), ("True", True), ("0", False), ("No", False)])
def test_flags(text, value):
    assert Settings.from_environment({"MAGI_COMPILE_AOT": text}).aot is value


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("mode", "Read-Only", "readonly"),
        ("mode", "'refresh'\r", "refresh"),
        ("on_miss", "ERROR", "error"),
        ("max_size", "10GB", 10**10),
        ("max_size", "10 GiB", 10 << 30),
        ("max_size", "1.5g", 1_500_000_000),
        ("max_size", "512Mi", 512 << 20),
        ("max_size", "4096", 4096),
        ("lock_timeout", "90", 90),
        ("lock_timeout", "10 minutes", 600),
        ("remote_timeout", "500ms", 0.5),
        ("lease_time", "1.5s", 1.5),
        ("dir", "~/x/", os.path.expanduser("~/x")),
        ("dir", "relative", os.path.abspath("relative")),
        ("remote", "Valkey://127.0.0.1:1/2", "redis://127.0.0.1:1/2"),
        ("remote", "/mnt/team cache", "file:///mnt/team%20cache"),
        ("remote", "file:///mnt/cache/", "file:///mnt/cache"),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    assert getattr(read(trust="1", **{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "accepted"),
    [
        ("mode", "fast", "readwrite, readonly, refresh, off, eager"),
        ("trust", "maybe", "true"),
        ("log", "loud", "debug"),
        ("max_size", "1,5GB", "10GB"),
        ("max_size", "0", "above zero"),
        ("max_size", "-1", "above zero"),
        ("lock_timeout", "soon", "30s"),
        ("remote", "127.0.0.1:1", "redis://"),
        ("remote", "file://relative", "absolute"),
        ("remote", "s3:///x", "bucket"),
        ("remote", "redis://127.0.0.1:1/cache", "database number"),
        ("signing_key", "short", "16 characters"),
        ("signing_key_file", "/no/such/file", "can be read"),
    ],
)
def test_a_wrong_value_names_the_setting_and_what_it_accepts(name, text, accepted):
    with pytest.raises(ConfigError, match=f"MAGICACHE_{name.upper()}.*{accepted}"):
        read(**{name: text})


@pytest.mark.parametrize(
    "settings",
    [
        {"remote": "ftp://:hunter2@127.0.0.1"},
        {"remote": "redis://:hunter2/x@127.0.0.1"},
        {"remote": "redis://:1#hunter2@127.0.0.1"},
        {"remote": "redis://:hunter2@127.0.0.1"},
        {"signing_key": "hunter2"},
        {"signing_key_file": "hunter2-pasted-in-the-wrong-place"},
    ],
    ids=str,
)
def test_errors_show_no_secret(settings):
    with pytest.raises(ConfigError) as raised:
        read(**settings)
    assert "hunter2" not in str(raised.value)


def test_repr_shows_no_secret():
    shown = repr(read(remote="redis://:hunter2@127.0.0.1", signing_key=KEY))
    assert "hunter2" not in shown and KEY not in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_key_file_reads_as_any_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "keys"
    path.write_bytes(f"# newest first\r\n{KEY} \r\n\r\n{OTHER_KEY}\r\n".encode(encoding))
    assert read(signing_key_file=str(path)).signing_keys == (KEY.encode(), OTHER_KEY.encode())
    assert read(signing_key_file=str(path)) == read(signing_key=f"{KEY}, {OTHER_KEY}")
    with pytest.raises(ConfigError, match="both"):
        read(signing_key_file=str(path), signing_key=KEY)


def test_a_key_file_in_another_encoding_is_refused_with_the_cure(tmp_path):
    (tmp_path / "keys").write_text(KEY, encoding="utf-16")
    with pytest.raises(ConfigError, match=r"MAGICACHE_SIGNING_KEY_FILE.*save it again as UTF-8"):
        read(signing_key_file=str(tmp_path / "keys"))


def test_a_remote_needs_a_key_or_trust_unless_the_cache_is_off():
    with pytest.raises(ConfigError, match=r"MAGICACHE_SIGNING_KEY.*MAGICACHE_TRUST"):
        read(remote="file:///mnt/cache")
    assert read(remote="file:///mnt/cache", mode="off").mode == "off"


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"extra `s3`: pip install obstore"):
        read(remote="gs://bucket", trust="1")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MAGICACHE_MAXSIZE", "MAGICACHE_MAX_SIZE"),
        ("MAGICACHE_AOT", "MAGI_COMPILE_AOT"),
        ("MAGI_CACHE_DIR", "MAGICACHE_DIR"),
    ],
)
def test_a_misspelt_name_warns_once(caplog, monkeypatch, name, meant):
    monkeypatch.setattr(errors, "_warned", {})
    assert Settings.from_environment({name: "1"}) == Settings.from_environment({name: "2"})
    assert caplog.messages == [f"{name} is not a setting and has no effect; did you mean {meant}?"]


@pytest.mark.parametrize("url", ["s3://bucket/cache", "redis://:hunter2@127.0.0.1/0", " 'FILE:///mnt/cache' "])
def test_a_url_in_place_of_the_folder_names_the_setting_that_was_meant(url):
    with pytest.raises(ConfigError, match=r"MAGICACHE_DIR is not valid.*MAGICACHE_REMOTE") as caught:
        Settings.from_environment({"MAGICACHE_DIR": url})
    assert "hunter2" not in str(caught.value)
