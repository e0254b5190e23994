"""`ray-persona evaluate`."""

import argparse

import ray_persona
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.cli.results import print_result
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.evaluation.options import EvaluateOptions
from ray_persona.options.base import Options
from ray_persona.text.languages import LanguageOptions

_OPTION_GROUPS: dict[str, type[Options]] = {
    "this run": EvaluateOptions,
    "languages": LanguageOptions,
    "labels": LabelOptions,
    "reading": ReadOptions,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `evaluate`."""
    parser.add_argument("model", metavar="MODEL", help="a starter's name, a model directory or a Hub name")
    parser.add_argument("data", metavar="DATA", nargs="+", help="labelled files, directories, globs or URIs")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    for title, options_class in _OPTION_GROUPS.items():
        add_flags(parser, title, options_class)


def run_command(arguments: argparse.Namespace) -> None:
    """Evaluate a model, and print the metrics."""
    options = get_explicit_options(arguments, *_OPTION_GROUPS.values())
    result = ray_persona.evaluate(arguments.model, arguments.data, **options)
    print_result(result, arguments.json)
    if not arguments.json and (excluded := result["other_language"])["posts"]:
        counts = f"posts: {excluded['posts']:,}"
        if excluded["users"]:
            counts += f", whole users: {excluded['users']:,}"
        print(f"Excluded for another language ({counts}). Add --languages any to include them.")
