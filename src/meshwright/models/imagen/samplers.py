"""The samplers, as arithmetic on the host.

After each call of the U-Net, every one of them takes a weighted sum of the same few images. So a sampler is a list of
such weights, and one compiled step serves all samplers and any number of steps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.config.diffusion import DiffusionSampling
from meshwright.errors import InputError
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.hub_config import Scheduler
from meshwright.models.imagen.schedules import level_table, log_snr

_CLEAN = math.inf
_FEW_STEPS = 15  # With fewer, diffusers' `lower_order_final` applies.


class Point(NamedTuple):
    level: float
    time: float  # What the U-Net is told.


class Move(NamedTuple):
    """One call of the U-Net, and the weights of the sum that gives the next noisy image."""

    level: float
    time: float
    noisy: float
    clean: float  # The predicted image, clipped or thresholded.
    unclipped: float = 0.0
    last: float = 0.0  # The clean image of the move before.
    noise: float = 0.0
    most_noise: float = 0.0  # If the model gives the variance, that lies between `noise` and this.
    is_remembered: float = 1.0  # Whether its clean image becomes `last`.


def _alpha(level: float) -> float:
    return (1 + math.exp(-level)) ** -0.5


def _sigma(level: float) -> float:
    return (1 + math.exp(level)) ** -0.5


def _ddim(now: Point, then: float) -> Move:
    """Song et al. 2020. It is also Euler's step in EDM, and DPM-Solver++'s of the first order."""
    kept = _sigma(then) / _sigma(now.level)
    return Move(*now, noisy=kept, clean=_alpha(then) - kept * _alpha(now.level))


def _ddpm(now: Point, then: float) -> Move:
    """Ho et al. 2020, equation 7."""
    fresh = -math.expm1(now.level - then)
    kept = _sigma(then) * (1 - fresh) ** 0.5 / _sigma(now.level)
    return Move(*now, noisy=kept, clean=_alpha(then) - kept * _alpha(now.level), noise=_sigma(then) * fresh**0.5)


def _second_order(before: float, now: Point, then: float, kind: str) -> Move:
    """DPM-Solver++(2M): Lu et al. 2022, algorithm 2."""
    step = (then - now.level) / 2
    share = -math.expm1(-step) / 2 if kind == "midpoint" else 1 + math.expm1(-step) / step
    slope = _alpha(then) * share * step / ((now.level - before) / 2)
    move = _ddim(now, then)
    return move._replace(clean=move.clean + slope, last=-slope)


def _renoised(move: Move, reached: float, wanted: float, strength: float = 1.0) -> Move:
    """The move to `reached`, and then the forward process from there to the noisier level `wanted`."""
    kept = _alpha(wanted) / _alpha(reached)
    added = strength**2 * max(0.0, 1 - kept**2)
    return move._replace(
        noisy=kept * move.noisy,
        clean=kept * move.clean,
        last=kept * move.last,
        noise=((kept * move.noise) ** 2 + added) ** 0.5,
    )


class Course:
    """The levels that one stage passes through, and the moves between them."""

    def __init__(self, config: UNetConfig, settings: DiffusionSampling, steps: int) -> None:
        self._config = config
        self._settings = settings
        self._steps = steps
        self._scheduler = config.diffusers.scheduler if config.diffusers else None
        self._table = level_table(self._scheduler) if self._scheduler else np.empty(0)

    def moves(self, strength: float = 1.0, repeats: int = 1) -> list[Move]:
        """Of the last `strength` of the steps. With `repeats`, each goes back and forth first, as in RePaint."""
        points = self._points()
        points = points[-max(1, int(len(points) * strength + 1e-9)) :]
        sampler = {"ddim": self._ddim, "ddpm": self._ddpm, "dpm++": self._dpm, "edm": self._heun}
        moves = []
        for step, following in zip(sampler[self._settings.sampler](points), [*points[1:], None], strict=True):
            now = Point(step[0].level, step[0].time)
            if following:
                there_and_back = _renoised(_ddpm(now, following.level), following.level, now.level)
                moves += [there_and_back._replace(is_remembered=0.0)] * (repeats - 1)
            moves += step
        return moves

    def _point(self, level: float) -> Point:
        if not self._scheduler:
            return Point(level, level)
        return Point(level, float(np.interp(-level, -self._table, np.arange(len(self._table)))))

    def _karras_levels(self, noisiest: float, cleanest: float, rho: float) -> np.ndarray:
        """Karras et al. 2022, equation 5."""
        roots = np.linspace(math.exp(-noisiest / 2 / rho), math.exp(-cleanest / 2 / rho), self._steps)
        return -2 * rho * np.log(roots)

    def _points(self) -> list[Point]:
        config = self._config
        if self._settings.sampler != "edm" and self._scheduler:
            return self._timesteps(self._scheduler)
        if self._settings.sampler != "edm" and config.schedule != "edm":
            return list(map(self._point, log_snr(config.schedule, 1 - np.arange(self._steps) / self._steps)))
        noisiest = -2 * math.log(config.edm.sigma_max)
        cleanest = -2 * math.log(config.edm.sigma_min)
        if config.schedule != "edm":
            trained = self._table if self._scheduler else log_snr(config.schedule, np.array([0.0, 1.0]))
            noisiest = max(noisiest, trained[-1])
            cleanest = min(cleanest, trained[0])
        return list(map(self._point, self._karras_levels(noisiest, cleanest, config.edm.rho)))

    def _timesteps(self, scheduler: Scheduler) -> list[Point]:
        """As diffusers spaces them. Its DPM-Solver spaces one more, and leaves out the cleanest."""
        is_solver = self._settings.sampler == "dpm++"
        if is_solver and scheduler.use_karras_sigmas:
            points = map(self._point, self._karras_levels(self._table[-1], self._table[0], 7))
            whole = math.floor if scheduler.beta_schedule == "squaredcos_cap_v2" else round
            return [Point(level, whole(time)) for level, time in points]

        count = len(self._table)
        if is_solver and scheduler.lambda_min_clipped is not None:
            count = int((self._table / 2 >= scheduler.lambda_min_clipped).sum())
        spaced = self._steps + is_solver
        spacing = scheduler.timestep_spacing or ("linspace" if is_solver else "leading")
        if spacing == "trailing":
            timesteps = np.round(np.arange(count, 0, -len(self._table) / self._steps))[: self._steps] - 1
        elif spacing == "linspace":
            timesteps = np.linspace(0, count - 1, spaced).round()[::-1][: self._steps]
        else:
            timesteps = (np.arange(spaced) * (count // spaced))[::-1][: self._steps] + scheduler.steps_offset
        if spaced > count or timesteps[0] >= len(self._table):
            raise InputError(
                f"The model's schedule has {count:,} timesteps, too few for {self._steps:,} steps.", "Ask for fewer."
            )
        return [Point(self._table[int(each)], float(each)) for each in timesteps if each >= 0]

    def _ddim(self, points: Sequence[Point]) -> list[list[Move]]:
        if not self._scheduler:
            return [[_ddim(now, then)] for now, then in _with_next_levels(points)]
        # diffusers steps by a fixed stride whatever the spacing, and keeps the noise that was predicted unclipped.
        end = _CLEAN if self._scheduler.set_alpha_to_one else self._table[0]
        steps = []
        for now in points:
            timestep = int(now.time) - len(self._table) // self._steps
            then = self._table[timestep] if timestep >= 0 else end
            move = _ddim(now, then)
            steps.append([move._replace(clean=_alpha(then), unclipped=move.clean - _alpha(then))])
        return steps

    def _ddpm(self, points: Sequence[Point]) -> list[list[Move]]:
        scheduler = self._scheduler or Scheduler()
        steps = []
        for now, then in _with_next_levels(points):
            move = _ddpm(now, then)
            forward_noise = (1 - (_alpha(now.level) / _alpha(then)) ** 2) ** 0.5 if now.time else 0.0
            if scheduler.has_large_variance:
                move = move._replace(noise=forward_noise)
            elif scheduler.learns_variance:
                move = move._replace(noise=max(move.noise, 1e-10), most_noise=forward_noise)
            steps.append([move])
        return steps

    def _dpm(self, points: Sequence[Point]) -> list[list[Move]]:
        scheduler = self._scheduler or Scheduler()
        end = _CLEAN if scheduler.final_sigmas_type == "zero" else self._table[0]
        ends_in_first_order = (
            end == _CLEAN or scheduler.euler_at_final or (scheduler.lower_order_final and self._steps < _FEW_STEPS)
        )
        steps = []
        for index, (now, then) in enumerate(_with_next_levels(points, end)):
            is_last = index == len(points) - 1
            has_slope = index > 0 and points[index - 1].level < now.level < then  # Levels that are bounded may repeat.
            if not has_slope or scheduler.solver_order == 1 or (is_last and ends_in_first_order):
                steps.append([_ddim(now, then)])
            else:
                steps.append([_second_order(points[index - 1].level, now, then, scheduler.solver_type)])
        return steps

    def _heun(self, points: Sequence[Point]) -> list[list[Move]]:
        """Karras et al. 2022, algorithm 2. The noise that begins a step is added by the step before."""
        settings = self._settings
        growth = 1 + min(settings.churn / self._steps, 2**0.5 - 1)
        noisiest = self._points()[0].level

        def churned(point: Point) -> Point:
            if not settings.churn_min <= math.exp(-point.level / 2) <= settings.churn_max:
                return point
            return self._point(max(point.level - 2 * math.log(growth), noisiest))

        starts = list(map(churned, points))
        steps = []
        for (start, next_start), then in zip(itertools.pairwise(starts), points[1:], strict=True):
            # The mean of the two slopes differs from the first by the change in the clean image.
            change = _alpha(then.level) * math.expm1((then.level - start.level) / 2) / 2
            corrected = Move(*then, noisy=1.0, clean=change, last=-change)
            steps.append(
                [_ddim(start, then.level), _renoised(corrected, then.level, next_start.level, settings.churn_noise)]
            )
        return [*steps, [_ddim(starts[-1], _CLEAN)]]


def _with_next_levels(points: Sequence[Point], end: float = _CLEAN) -> list[tuple[Point, float]]:
    return list(zip(points, [*(each.level for each in points[1:]), end], strict=True))
