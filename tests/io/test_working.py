import threading

from meshwright.io import terminal


def test_work_that_lasts_is_announced_unless_an_inner_stage_speaks_for_it(monkeypatch):
    said = []
    heard = threading.Event()
    monkeypatch.setattr(terminal, "say", lambda topic, text: (said.append(topic), heard.set()))
    monkeypatch.setattr(terminal, "_PATIENCE_S", 1000)
    with terminal.working("Quick", "work"):
        pass
    with terminal.working("Outer", "work"):
        monkeypatch.setattr(terminal, "_PATIENCE_S", 0)
        with terminal.working("Inner", "work"):
            assert heard.wait(60)
            assert said == ["Inner"]
