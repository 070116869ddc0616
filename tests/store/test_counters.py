from concurrent.futures import ThreadPoolExecutor

import pytest

from magicache.store import Event, counters
from tests.store.samples import run


def test_events_add_up():
    for event in [
        Event("hit", tier="local", seconds=1),
        Event("graph_hit", tier="remote", seconds=2),
        Event("miss", seconds=4),
        Event("graph_miss", seconds=8),
        Event("fallback"),
        Event("error"),
        Event("timeout", tier="remote"),
    ]:
        counters.count(event)
    others = {"uncompiled_calls": 0, "compile_seconds": 4, "saved_seconds": 1}  # a graph hit saves nothing
    counted_once = "hits misses graph_hits graph_misses fallbacks errors timeouts remote_hits remote_errors"
    assert counters.stats() == dict.fromkeys(counted_once.split(), 1) | others


def test_stats_is_a_copy_and_threads_lose_no_count():
    before = counters.stats()
    with ThreadPoolExecutor(8) as pool:
        pool.map(counters.count, [Event("hit")] * 2000)
    assert (before["hits"], counters.stats()["hits"]) == (0, 2000)


def test_a_forked_child_counts_from_zero(tmp_path):
    code = """
        counters.count(Event("hit"))
        if os.fork():
            os.wait()
        print(counters.stats()["hits"])
        """
    assert run(code, dir=tmp_path)[0].split() == ["0", "1"]


@pytest.mark.parametrize(
    ("setup", "level", "expected"),
    [
        ("", "", "magicache: warning: loud\n"),
        ("", "Info", "magicache: info: quiet\nmagicache: warning: loud\n"),
        ("", "error", ""),
        ("import logging; logging.basicConfig(format='app %(message)s')", "info", "app quiet\napp loud\n"),
    ],
)
def test_each_line_at_the_chosen_level_appears_once(tmp_path, setup, level, expected):
    code = f"{setup}\nerrors.log.info('quiet'); errors.warn_once('loud'); errors.warn_once('loud')"
    assert run(code, dir=tmp_path, log=level)[1] == expected
