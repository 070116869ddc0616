"""What holds on every engine."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from magicache.errors import Damaged
from magicache.store import counters, format
from magicache.store.remote.backend import ignore_progress
from magicache.store.remote.connect import connect
from tests.store.samples import KEY, OTHER_SIGNING_KEY, blob_path, files, loadable, noise, put, run, sample, start
from tests.store.servers import until

LEASE = f"leases/{KEY}"


def uploaded(store, *args, **kwargs):
    variant = put(store, *args, **kwargs)
    store.flush()
    return variant


def lease_of(store):
    return connect(store.settings).get(LEASE, ignore_progress)


def test_another_machine_hits_and_keeps_a_copy(remote, machine):
    contents = {"large": noise(5_000_000), "empty": b""} | {f"kernel{n}": b"%d " % n * 1000 for n in range(20)}
    variant = uploaded(machine(remote), contents=contents)
    reader = machine(remote)
    assert list(reader.variants(KEY)) == [variant]
    assert reader.read(variant, "large") == contents["large"]
    assert [reader.used(variant), reader.used(variant)] == ["remote", "local"]
    assert loadable(machine("", dir=reader.settings.dir)) == [variant]
    assert counters.stats()["errors"] == 0


def test_local_variants_come_first_and_once(remote, machine):
    older = uploaded(machine(remote), 1)
    store = machine(remote)
    newer = uploaded(store, 2)
    assert list(store.variants(KEY)) == [newer, older]


def test_blobs_that_were_left_out_are_uploaded_too(remote, machine):
    offline = machine("")
    put(offline, 1, contents={"kernel": b"shared"})
    store, (variant, _) = machine(remote, dir=offline.settings.dir), sample(2, contents={"kernel": b"shared"})
    assert store.publish(variant, {})
    store.flush()
    assert loadable(machine(remote)) == [variant]


def test_uploads_end_before_the_process_does(remote, machine, tmp_path):
    code = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=put, args=(store, 1))
        child.start()
        child.join()
        put(store, 2)
        """
    run(code, dir=tmp_path / "writer", remote=remote, trust=1, remote_timeout=30)
    assert loadable(machine(remote, signing_keys=(), trust=True)) == [sample(1)[0], sample(2)[0]]


def test_the_remote_repairs_a_damaged_local_blob(remote, machine):
    store = machine(remote)
    variant = uploaded(store)
    blob_path(store, variant.blobs["code"]).write_bytes(b"damaged")
    assert loadable(store) == [variant]
    assert store.used(variant) == "remote"
    assert loadable(machine("", dir=store.settings.dir)) == [variant]


def test_a_local_store_that_cannot_be_written_still_shares(remote, machine, tmp_path):
    (tmp_path / "file").touch()
    variant = uploaded(machine(remote, dir=str(tmp_path / "file")))
    reader = machine(remote, dir=str(tmp_path / "file"))
    assert loadable(reader) == [variant]
    assert reader.used(variant) == "remote"


@pytest.mark.parametrize("damage", ["evicted", "flipped"])
@pytest.mark.parametrize("what", ["record", "blob"])
def test_a_lost_object_is_a_miss_that_the_next_publish_heals(remote, machine, what, damage):
    variant, reader = uploaded(machine(remote)), machine(remote)
    backend = connect(reader.settings)
    name = format.blob_name(variant.blobs["kernel"]) if what == "blob" else format.record_name(KEY, variant.id)
    stored = backend.get(name, ignore_progress)
    backend.delete(name) if damage == "evicted" else backend.put(name, stored[:-1] + bytes([stored[-1] ^ 1]))

    assert loadable(reader) == []
    reader.discard(variant)
    reader.flush()
    assert not backend.ids(KEY)
    uploaded(reader)
    assert loadable(machine(remote)) == [variant]


def test_a_lost_blob_that_no_load_needs_costs_no_hit(remote, machine):
    variant = uploaded(machine(remote), contents={"code": b"code", "summary": b"only for people"})
    connect(machine(remote).settings).delete(format.blob_name(variant.blobs["summary"]))
    for reader in (machine(remote), machine(remote)):
        assert list(reader.variants(KEY)) == [variant]
        assert reader.read(variant, "code") == b"code"
        assert reader.used(variant) == "remote"
        with pytest.raises(Damaged):
            reader.read(variant, "summary")
        reader.flush()


def test_a_writer_sends_again_what_the_remote_has_lost(remote, machine):
    writer = machine(remote)
    first = uploaded(writer, 1, contents={"kernel": b"shared"})
    for name in (format.record_name(KEY, first.id), format.blob_name(first.blobs["kernel"])):
        connect(writer.settings).delete(name)
    second = uploaded(writer, 2, contents={"kernel": b"shared"})
    assert loadable(machine(remote)) == [second]


def test_an_object_past_the_size_limit_is_refused(remote, machine, monkeypatch):
    variant = uploaded(machine(remote), contents={"large": noise(5_000_000)})
    monkeypatch.setattr(format, "MAX_BLOB_BYTES", 1000)
    with pytest.raises(Damaged, match="limit"):
        machine(remote).read(variant, "large")


def test_another_signers_variant_is_refused_and_left_in_place(remote, machine, warnings):
    variant, reader = uploaded(machine(remote, signing_keys=(OTHER_SIGNING_KEY,))), machine(remote)
    assert list(reader.variants(KEY)) == []
    reader.flush()
    assert "not signed" in warnings()[0]
    assert loadable(machine(remote, signing_keys=(OTHER_SIGNING_KEY,))) == [variant]


def test_one_machines_discard_does_not_reach_the_others(remote, machine):
    variant, reader = uploaded(machine(remote)), machine(remote)
    reader.discard(next(reader.variants(KEY)))
    reader.flush()
    assert list(reader.variants(KEY)) == []
    assert loadable(machine(remote)) == [variant]


@pytest.mark.parametrize("setting", ["mode", "remote_mode"])
def test_a_readonly_remote_is_read_and_never_written(remote, machine, setting):
    variant, reader = uploaded(machine(remote)), machine(remote, **{setting: "readonly"})
    with reader.lock(KEY, "model"):
        assert lease_of(reader) is None
        assert loadable(reader) == [variant]
        assert reader.used(variant) == "remote"
        reader.publish(*sample(2))
    reader.flush()
    assert loadable(machine(remote)) == [variant]
    assert len(files(reader.settings.dir, "variants")) == (0 if setting == "mode" else 2)


def test_one_of_many_wins_each_swap(remote, machine):
    backend, current = connect(machine(remote).settings), None
    for turn in range(2):
        offers = [b"%d of %d" % (number, turn) for number in range(8)]
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(lambda offer, old=current: backend.swap(LEASE, old, offer, 60), offers))
        current = backend.get(LEASE, ignore_progress)
        assert [offer for offer, success in zip(offers, won, strict=True) if success] == [current]
    assert not backend.swap(LEASE, b"another's", None, 60)
    assert backend.swap(LEASE, current, None, 60)
    assert backend.get(LEASE, ignore_progress) is None


def test_a_waiter_says_for_whom_and_then_sees_what_was_published(remote, machine, caplog):
    caplog.set_level(logging.INFO, "magicache")
    holder, waiter = machine(remote), machine(remote)

    def wait_and_look():
        with waiter.lock(KEY, "model"):
            return loadable(waiter)

    with ThreadPoolExecutor(1) as pool, holder.lock(KEY, "model"):
        seen = pool.submit(wait_and_look)
        until(lambda: f"model: waiting for pid {os.getpid()} on " in caplog.text)
        variant = put(holder, contents={str(number): noise(300_000, number) for number in range(10)})
    assert seen.result() == [variant]


def test_a_living_holder_keeps_its_lease_past_the_lease_time(remote, machine):
    with machine(remote, lease_time=1.0).lock(KEY, "model"), machine(remote, lock_timeout=1.5).lock(KEY, "model"):
        assert counters.stats()["timeouts"] == 1


def test_a_dead_holder_is_replaced(remote, machine, tmp_path):
    code = 'with store.lock(KEY, "model"): print("holding"); input()'
    with start(code, dir=tmp_path / "holder", remote=remote, trust=1, lease_time=0.5, remote_timeout=30) as holder:
        assert holder.stdout.readline() == "holding\n"
        holder.kill()
    store = machine(remote, lock_timeout=20)
    with store.lock(KEY, "model"):
        assert f"pid {os.getpid()} ".encode() in lease_of(store)
    store.flush()
    assert lease_of(store) is None


def test_a_lost_lease_stays_with_its_new_holder_and_both_publish(remote, machine):
    first, second = machine(remote), machine(remote)
    losing = first.lock(KEY, "model")
    losing.__enter__()
    connect(first.settings).delete(LEASE)
    with second.lock(KEY, "model"):
        taken = lease_of(second)
        variants = [put(first, 1), uploaded(second, 2)]
        losing.__exit__(None, None, None)
        first.flush()
        assert lease_of(second) == taken
    assert loadable(machine(remote)) == variants
    assert counters.stats()["errors"] == 0


@pytest.mark.parametrize("line", [b"\xff\0", b"a b nan \x1b[2J", b"x" * 5000], ids=["bytes", "fields", "long"])
def test_a_garbled_lease_is_taken_over(remote, machine, line):
    store = machine(remote, lease_time=0.2, lock_timeout=20)
    assert connect(store.settings).swap(LEASE, None, line, 60)
    with store.lock(KEY, "model"):
        assert counters.stats()["timeouts"] == counters.stats()["errors"] == 0


def test_a_forked_child_does_not_hang_or_release_its_parents_lease(remote, tmp_path):
    code = """
        import multiprocessing
        from magicache.store.remote.connect import connect

        def work():
            with store.lock(hex32(5), "model"):
                loadable(store, hex32(5))
                put(store, key=hex32(5))

        with store.lock(KEY, "model"):
            put(store)
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            print(child.exitcode, connect(store.settings).get(f"leases/{KEY}", int) is not None)
        print(len(loadable(store, hex32(5))))
        """
    output, errors = run(code, dir=tmp_path / "parent", remote=remote, trust=1, remote_timeout=30)
    assert output.split() == ["0", "True", "1"]
    assert "forked child" in errors if remote.startswith("s3") else errors == ""


def test_background_threads_import_nothing(remote, tmp_path):
    """A child forked during such an import would wait for ever for the module's lock."""
    code = """
        import threading

        def watch(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])

        sys.addaudithook(watch)
        put(store)
        with store.lock(KEY, "model"):
            loadable(store, hex32(5))
        store.flush()
        """
    assert run(code, dir=tmp_path / "store", remote=remote, signing_key="k" * 16, remote_timeout=30) == ("", "")
