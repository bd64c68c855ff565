"""Breaks into a run between two of its steps."""

from meshwright.training.loop import Loop


class Crash(Exception):
    pass


def after_step(monkeypatch, step, action):
    read = Loop._read

    def reading(self, metrics):
        figures = read(self, metrics)
        if figures["step"] == step:
            action()
        return figures

    monkeypatch.setattr(Loop, "_read", reading)


def crash():
    raise Crash
