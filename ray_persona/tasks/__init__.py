"""Prediction tasks. A task defines the loss, metrics and output columns; an architecture, the network."""

from ray_persona.tasks.base import Task, TaskName
from ray_persona.tasks.classes import Classes
from ray_persona.tasks.labels import Labels
from ray_persona.tasks.traits import Traits
from ray_persona.tasks.types import Types

TASKS: dict[str, type[Task]] = {"traits": Traits, "types": Types, "labels": Labels, "classes": Classes}

__all__ = ["TASKS", "Classes", "Labels", "Task", "TaskName", "Traits", "Types"]
