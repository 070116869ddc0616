import gc

from magicache.cpython.heap import tracked_objects

HELD = {"models": [["one that a module holds"]]}


def test_frozen_objects_are_listed_once_and_stay_frozen():
    gc.freeze()
    try:
        newer = ["made after the freeze"]
        listed = list(map(id, tracked_objects()))
        assert listed.count(id(HELD["models"][0])) == listed.count(id(newer)) == 1
        unfrozen = set(map(id, gc.get_objects()))
        assert id(newer) in unfrozen and id(HELD["models"][0]) not in unfrozen
    finally:
        gc.unfreeze()
