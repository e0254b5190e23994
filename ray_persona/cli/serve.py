"""`ray-persona serve`."""

import argparse

from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.runtime.serve.options import ListenOptions, ServeOptions
from ray_persona.runtime.session import RayOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `serve`."""
    add_flags(parser, "listening", ListenOptions)
    add_flags(parser, "models and replicas", ServeOptions)
    add_flags(parser, "Ray", RayOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Serve until a signal arrives, and print the URL once the models are loaded."""
    from ray_persona.runtime.serve.command import run_server

    run_server(
        ServeOptions.parse(get_explicit_options(arguments, ServeOptions)),
        ListenOptions.parse(get_explicit_options(arguments, ListenOptions)),
        RayOptions.parse(get_explicit_options(arguments, RayOptions)),
        on_ready=lambda url: print(f"Serving on {url} (try it at {url}/docs)", flush=True),
    )
