"""Runs lm-evaluation-harness's tasks, its own or the user's, and collects their scores."""

import contextlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import lm_eval
from lm_eval.tasks import TaskManager

from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError, MeshwrightError, first_line, suggest
from meshwright.evaluation.harness_model import DeployedLM

Scores = dict[str, dict[str, float | None]]


def _load(names: Sequence[str], include_path: Path | None) -> tuple[TaskManager, list[Any]]:
    """Also reads each task's data, so that a fault in it shows before the model is loaded."""
    if include_path and not include_path.is_dir():
        raise InputError(f"There is no folder {include_path}.", "Give the folder that holds the tasks' YAML files.")
    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    # Listing the harness's own thousands of tasks takes seconds, which a user's files do not need.
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if any(name not in files and name not in manager.all_tasks for name in names):
        manager = TaskManager(include_path=include_path)
    tasks = []
    for name in names:
        if name in files and not Path(name).is_file():
            raise InputError(f"There is no task file {name}.", "Check the path.")
        matches = [name] if name in files else manager.match_tasks([name]) or manager.match_tasks([name.lower()])
        if not matches:
            near = suggest(name, manager.all_tasks)
            advice = near if near.startswith("Did") else "List the harness's tasks with: lm_eval ls tasks"
            raise InputError(f"There is no task {name!r}.", f"{advice} Name a task of your own by its YAML file.")
        try:
            loaded = manager.load(matches)
        except Exception as error:  # Reading a task's YAML, templates and data can raise anything.
            raise InputError(
                f"The task {name} cannot be loaded: {first_line(error.__cause__ or error)}",
                "Check its YAML, and that its data can be reached. Relative paths start at the working directory.",
            ) from error
        members = {member for children in loaded["group_map"].values() for member in children}
        tasks += [each for key, each in (loaded["groups"] | loaded["tasks"]).items() if key not in members]
    return manager, tasks


class Tasks:
    def __init__(
        self, deployment: Deployment, names: Sequence[str], include_path: Path | None, window: int | None, chat: bool
    ) -> None:
        self._model = DeployedLM(deployment, max_length=window)
        self._chat = chat
        if chat:
            self._model.apply_chat_template([{"role": "user", "content": "Is there a template?"}])
        with contextlib.redirect_stdout(sys.stderr):
            self._manager, self._tasks = _load(names, include_path)

    def run(self, num_fewshot: int | None, limit: int | None) -> Scores:
        """Each task's metrics. One that a filter other than the default made is named `metric,filter`."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                results = lm_eval.simple_evaluate(
                    self._model,
                    tasks=self._tasks,
                    task_manager=self._manager,
                    num_fewshot=num_fewshot,
                    limit=limit,
                    apply_chat_template=self._chat,
                    log_samples=False,
                    torch_random_seed=None,
                )
        except MeshwrightError:
            raise
        except (ValueError, KeyError, AssertionError, jinja2.TemplateError) as error:
            raise InputError(
                f"lm-evaluation-harness refused the tasks: {first_line(error)}", "Check their YAML; --debug shows more."
            ) from error
        return {
            task: {key.removesuffix(",none"): _number(value) for key, value in metrics.items() if "," in key}
            for task, metrics in results["results"].items()
        }


def _number(value: Any) -> float | None:
    return None if isinstance(value, str) or not math.isfinite(value) else float(value)
