"""Resolves and validates the arguments of `train` and `crossval` before Ray starts."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from ray_persona.corpus.files import Inputs
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.datasets.dataset import LabelledDataset
from ray_persona.errors import InputError
from ray_persona.evaluation.api import get_single_model_source
from ray_persona.models.architectures import get_network_class
from ray_persona.models.config import (
    ModelConfig,
    ModelSource,
    format_model_source,
    list_shared_locations,
    read_config,
    resolve_model_source,
)
from ray_persona.models.settings import Settings
from ray_persona.models.sources import ModelReference
from ray_persona.runtime.session import RayOptions, start_session
from ray_persona.storage.location import Location
from ray_persona.tasks import TASKS, Task, TaskName
from ray_persona.training.options import SettingsOptions
from ray_persona.training.recipe import Recipe, check_settings, resolve_settings
from ray_persona.training.teachers import check_teacher

if TYPE_CHECKING:
    from ray_persona.training.distributed import WorkerGroup


@dataclass(frozen=True)
class TrainingPlan:
    """A validated request. Its dataset is open but unread, so its recipe has no statistics yet."""

    recipe: Recipe
    dataset: LabelledDataset
    label_options: LabelOptions
    ray_options: RayOptions

    @classmethod
    def from_arguments(
        cls,
        arguments: Mapping[str, Any],
        inputs: Inputs,
        name: str,
        teachers: Sequence[ModelSource] = (),
        unlabelled: Inputs = (),
    ) -> Self:
        """Validate the `arguments` that `train` and `crossval` have in common, and open `inputs`.

        Without `inputs`, the first of `teachers` defines the task, and they label the posts of `unlabelled`.
        """
        read_options = ReadOptions.from_arguments(arguments)
        label_options = LabelOptions.from_arguments(arguments)
        ray_options = RayOptions.from_arguments(arguments)
        init = get_single_model_source(arguments["init"], "init") if arguments["init"] else None
        teachers = tuple(resolve_model_source(teacher) for teacher in teachers)
        options = SettingsOptions.from_arguments({**arguments, "init": None})  # `init` may be a loaded model
        architecture, overrides = arguments["architecture"], options.load_overrides()
        if init and read_config(init).is_external:
            overrides, init = _use_as_encoder(init, architecture, overrides), None
        settings = resolve_settings(architecture, overrides, init)
        init_config, teacher_configs = read_config(init) if init else None, list(map(read_config, teachers))
        tasks = _list_allowed_tasks(architecture, options.task, init_config, teacher_configs)

        def open_dataset(task: Sequence[TaskName], targets: list[str] | None) -> LabelledDataset:
            if inputs:
                return LabelledDataset.open(
                    inputs, read_options, label_options, task=task, targets=targets, unlabelled=unlabelled
                )
            teacher_task = _get_teacher_task(teacher_configs[0], architecture, tasks, label_options, settings)
            return LabelledDataset.open_unlabelled(
                unlabelled, read_options, TASKS[teacher_task.name](targets or teacher_task.targets)
            )

        dataset = open_dataset(tasks, None)
        if init_config and set(init_config.targets) == set(dataset.task.targets):
            # In the order of the initial network's outputs.
            dataset = open_dataset([dataset.task.name], init_config.targets)
        if not inputs and settings.languages is None and teacher_configs[0].languages:
            settings = settings.model_copy(update={"languages": tuple(teacher_configs[0].languages)})
        check_settings(settings, dataset.task)
        for teacher in teachers:
            check_teacher(teacher, dataset.task)
        recipe = Recipe(name, architecture, dataset.task, settings, init, teachers, not inputs)
        return cls(recipe, dataset, label_options, ray_options)

    def open_dev_dataset(self, inputs: Inputs) -> LabelledDataset:
        """Open `inputs` with the options, task and targets of the training data."""
        task = self.dataset.task
        return LabelledDataset.open(
            inputs, self.dataset.read_options, self.label_options, task=task.name, targets=task.targets
        )

    def compute_request_digest(self, dev_dataset: LabelledDataset | None) -> str:
        """Hash the request without reading the data. `metrics.json` stores it, to detect a repeated call."""
        corpora = [self.dataset.labelled, self.dataset.unlabelled, dev_dataset and dev_dataset.labelled]
        fingerprints = [corpus and corpus.fingerprint for corpus in corpora]
        request = [self.recipe.name, self.recipe.compute_identity(), fingerprints]
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()[:16]

    @contextmanager
    def start_workers(self, checkpoint_directory: Location) -> Iterator[WorkerGroup]:
        """Start a Ray session, and check that its nodes can reach the inputs and `checkpoint_directory`."""
        with start_session(self.ray_options) as session:
            from ray_persona.runtime.visibility import require_shared, require_visible
            from ray_persona.training.distributed import WorkerGroup

            models = [model for model in (self.recipe.init, *self.recipe.teachers) if model]
            require_visible(*self.dataset.list_first_files(), *list_shared_locations(models))
            require_shared(checkpoint_directory)
            worker_count = self.ray_options.workers or (session.workers if self.ray_options.gpu else 1)
            yield WorkerGroup(worker_count, self.ray_options.gpu, session.embedded)


def _use_as_encoder(init: ModelSource, architecture: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` with the settings that fine-tune the encoder of the classifier `init`."""
    source = format_model_source(str(replace(ModelReference.parse(init), name=None)))
    if read_config(init).architecture != "transformers":
        raise InputError(f"--init {source} is a dictionary, which has no weights. Remove --init.")
    if architecture != "encoder":
        raise InputError(
            f"--init {source} is a transformer and is incompatible with the architecture {architecture}. "
            "Train encoder, or pass it as --teacher."
        )
    if "encoder" in overrides:
        raise InputError(f"The setting encoder is incompatible with --init {source}. Remove one of them.")
    return {"encoder": source, "fine_tune": True} | overrides


def _list_allowed_tasks(
    architecture: str, requested_task: TaskName | None, init: ModelConfig | None, teachers: list[ModelConfig]
) -> Sequence[TaskName]:
    """List the tasks that the data may choose from."""
    tasks = get_network_class(architecture).tasks
    if requested_task and requested_task not in tasks:
        raise InputError(
            f"--task {requested_task} is incompatible with the architecture {architecture}, which supports "
            f"{' and '.join(tasks)}. Remove --task, or choose another architecture."
        )
    if requested_task:
        return [requested_task]
    if teachers and teachers[0].task in tasks:
        return [teachers[0].task]
    if init and init.task != "classes":
        return [task for task in tasks if task in (init.task, "classes")]
    return tasks


def _get_teacher_task(
    teacher: ModelConfig,
    architecture: str,
    allowed_tasks: Sequence[TaskName],
    label_options: LabelOptions,
    settings: Settings,
) -> Task:
    """Return the task of a run without labelled data: the teacher's, with the targets of --target if any."""
    if teacher.task not in allowed_tasks:
        raise InputError(
            f"The teacher {teacher.name} predicts {teacher.task}, but this run of {architecture} trains "
            f"{' or '.join(allowed_tasks)}. Remove any --task, or choose an architecture for {teacher.task}."
        )
    for option, is_set in {
        "--labels": label_options.labels,
        "--person-column": label_options.person_column,
        "The setting standardise": settings.standardise,
    }.items():
        if is_set:
            raise InputError(f"{option} applies to labelled DATA, and there is none. Remove it, or add DATA.")
    return TASKS[teacher.task](list(dict.fromkeys(label_options.target)) or teacher.targets)
