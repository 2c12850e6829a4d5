import importlib
import sys

from recorder.internals.late_import import WhenImported


def test_the_action_follows_the_import_or_runs_at_once(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], list(sys.meta_path)
    watcher = WhenImported("imported_late", lambda module: seen.append(module.ANSWER))

    watcher.install()
    assert seen == []
    importlib.import_module("imported_late")
    watcher.remove()
    assert (seen, sys.meta_path) == ([42], finders)
    watcher.install()
    del sys.modules["imported_late"]
    assert (seen, sys.meta_path) == ([42, 42], finders)
