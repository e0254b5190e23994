"""Resolution of the task and its targets across the label schemas of all inputs."""

from collections.abc import Sequence
from dataclasses import replace

from ray_persona.corpus.columns import find_column, format_names
from ray_persona.corpus.labels.schema import LabelSchema
from ray_persona.corpus.labels.targets import Target, infer_task, is_suitable_for_task
from ray_persona.corpus.options import LabelOptions
from ray_persona.errors import InputError

TASK_REQUIREMENTS = {
    "traits": "a user column, and numbers that are the same in all of a user's rows "
    "or are in a --labels table",
    "types": "a user column, and 0/1 columns or MBTI types that are the same in all of a user's rows "
    "or are in a --labels table",
    "labels": "a `labels` list or a 0/1 column per label",
    "classes": "a column with one class name per row, which is named `label` or chosen with --target",
}


def find_target(name: str, targets: dict[str, Target]) -> Target | None:
    """Find the target `name` in `targets`. Stability falls back to reversed neuroticism."""
    if match := find_column(name, list(targets)):
        return targets[match]
    opposite = find_column("neuroticism", list(targets)) if name.casefold() == "stability" else None
    return replace(targets[opposite], is_reversed=True) if opposite else None


def validate_target(target: Target, task: str, source: str) -> Target:
    """Return `target` with the value type of `task`, or raise InputError if its column does not suit it."""
    if target.conflict and task != "labels":
        raise InputError(
            f"{source}: column {target.column!r} varies within a user: {target.conflict}. The task {task!r} "
            "needs one value per user. Correct the rows, or choose other columns with --target."
        )
    if not is_suitable_for_task(target, task):
        raise InputError(
            f"{source}: column {target.column!r} does not suit the task {task!r}, which needs "
            f"{TASK_REQUIREMENTS[task]}. Correct the column, or choose other columns with --target."
        )
    if task != "traits":
        return replace(target, is_binary=True)
    return target if target.letter or target.is_reversed else replace(target, is_binary=False)


def explain_exclusion(target: Target, task: str) -> str:
    """Explain why `target` is not used for `task`."""
    if not target.is_default:
        return "demographic or bookkeeping, and not named by --target"
    if task == "classes":
        return "the task 'classes' reads one column"
    if is_suitable_for_task(target, task):
        return "the `labels` list or a column of the same name takes precedence"
    if task != "labels" and not target.is_per_user:
        return f"the task {task!r} needs one value per user"
    return f"the task {task!r} needs 0 or 1"


def _mark_selected(target: Target) -> Target:
    """Mark `target` as named by --target. A number that is not 0 or 1 can only be a per-user target."""
    is_trait = bool(target.conflict) and not (target.is_binary or target.is_nearly_binary)
    return replace(target, is_default=True, is_per_user=target.is_per_user or is_trait)


def _has_target(schema: LabelSchema, name: str) -> bool:
    """Return whether `schema` provides `name`. A list column whose labels were not collected may hold any."""
    return name in schema.targets or bool(schema.list_column and (not schema.labels or name in schema.labels))


def select_targets(schemas: list[LabelSchema], requested_names: Sequence[str]) -> list[LabelSchema]:
    """Restrict `schemas` to the `requested_names` of --target. Raise InputError for an unknown name."""
    selected_schemas = []
    for schema in schemas:
        matches = {name: find_target(name, schema.targets) for name in requested_names}
        targets = {name: _mark_selected(target) for name, target in matches.items() if target}
        selected_schemas.append(
            replace(schema, targets=targets, list_column=None if targets else schema.list_column)
        )
    for name in requested_names:
        if not any(_has_target(schema, name) for schema in selected_schemas):
            all_names = (key for schema in schemas for key in (*schema.targets, *schema.labels))
            available_names = list(dict.fromkeys(all_names))
            raise InputError(
                f"--target {name!r} is not a numeric or yes-or-no column. "
                f"Choose from {format_names(available_names)}."
            )
    return selected_schemas


def resolve_task(
    schemas: list[LabelSchema], allowed_tasks: Sequence[str], requested_names: Sequence[str]
) -> str:
    """Choose among `allowed_tasks`. `classes` needs a class column, and no target for another task."""
    other_tasks = [task for task in allowed_tasks if task != "classes"]
    if not other_tasks:
        return "classes"
    can_be_classes = "classes" in allowed_tasks and all(
        schema.class_column and schema.class_column.is_default for schema in schemas
    )
    if requested_names:
        if can_be_classes and not any(find_target(requested_names[0], schema.targets) for schema in schemas):
            return "classes"
        schemas = select_targets(schemas, requested_names)
    task = other_tasks[0] if len(other_tasks) == 1 else _infer_common_task(schemas)
    return "classes" if can_be_classes and not any(_has_targets(schema, task) for schema in schemas) else task


def _has_targets(schema: LabelSchema, task: str) -> bool:
    """Return whether `schema` has a default target for `task`, apart from a column of several classes."""
    if schema.list_column and task == "labels":  # it takes precedence, and holds one label per row
        return False
    class_column = schema.class_column and schema.class_column.name
    return any(
        target.is_default
        and is_suitable_for_task(target, task)
        and (target.column != class_column or (target.is_valid and (target.is_binary or task == "traits")))
        for target in schema.targets.values()
    )


def _infer_common_task(schemas: list[LabelSchema]) -> str:
    """Infer the one task that all `schemas` support."""
    tasks = {
        schema.task or ("labels" if schema.list_column else infer_task(schema.targets)) for schema in schemas
    }
    if "labels" in tasks and len(tasks) > 1:
        raise InputError(
            "Some inputs have per-post labels and others have per-user labels. "
            "Remove the inputs of one type, or choose the columns with --target."
        )
    if not any(
        schema.list_column or any(target.is_per_user for target in schema.targets.values())
        for schema in schemas
    ):
        return "labels"
    return "traits" if "traits" in tasks else tasks.pop()


def infer_common_targets(schemas: list[LabelSchema], task: str, options: LabelOptions) -> list[str]:
    """Return the names in --target, or else the union of the default targets that suit `task`."""
    if options.target:
        return list(dict.fromkeys(options.target))
    names: dict[str, str] = {}
    for schema in schemas:
        suitable = [
            name
            for name, target in schema.targets.items()
            if target.is_default and is_suitable_for_task(target, task)
        ]
        for name in schema.labels if schema.list_column and task == "labels" else suitable:
            names.setdefault(name if schema.list_column else name.casefold(), name)
    has_both = any(
        find_column("stability", list(schema.targets)) and find_column("neuroticism", list(schema.targets))
        for schema in schemas
    )
    if "stability" in names and "neuroticism" in names and not has_both:
        names["neuroticism"] = names["stability"]
    return list(dict.fromkeys(names.values()))
