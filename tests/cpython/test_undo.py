import gc

from magicache.cpython.undo import collector_paused


def test_the_collector_is_on_again_when_a_pause_ends_just_as_another_begins(monkeypatch):
    first, is_enabled = collector_paused(), gc.isenabled
    first.__enter__()

    def asked_just_before_the_first_ends():
        answer = is_enabled()
        first.__exit__(None, None, None)
        return answer

    monkeypatch.setattr(gc, "isenabled", asked_just_before_the_first_ends)
    with collector_paused():
        pass
    assert is_enabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
