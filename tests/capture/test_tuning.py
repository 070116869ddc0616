from types import SimpleNamespace

from magicache.capture.tuning import kernel_folders, saving_tuning
from magicache.config import Settings
from magicache.replay.tuning import restore_tuning
from magicache.store import Variant, open_store


def test_tuning_results_are_saved_after_the_first_step_and_restored_on_another_machine(tmp_path, monkeypatch):
    source = "# kernel path: /somewhere/ab/cab12.py\n# kernel path: /somewhere/ab/cab34.py\n"
    entry = SimpleNamespace(compiled_fw=SimpleNamespace(result=SimpleNamespace(source_code=source)), compiled_bw=None)
    graph = Variant("0" * 32, "1" * 32, "graph", "model", "frame", 0.0, blobs={"graph": "2" * 64})
    store = open_store(Settings.from_environment())
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "first"))

    def tune():
        (tmp_path / "first/ab").mkdir(parents=True, exist_ok=True)
        (tmp_path / "first/ab/chosen.best_config").write_text('{"XBLOCK": 128}')

    run = saving_tuning(tune, store, graph, kernel_folders(entry))
    run()
    run()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "second"))
    restore_tuning(store, graph.blobs["graph"])
    assert (tmp_path / "second/ab/chosen.best_config").read_text() == '{"XBLOCK": 128}'
