"""Filtering of what Ray's native code writes to stderr."""

import os

import pytest

from ray_persona.runtime.ray_logging import drop_log_level_notice


def test_only_log_level_notice_is_dropped_even_after_an_error(capfd):
    with pytest.raises(RuntimeError), drop_log_level_notice():
        os.write(2, b"before\n[I] logging.cc: Set ray log level from environment variable\nafter\n")
        raise RuntimeError
    os.write(2, b"restored\n")
    assert capfd.readouterr().err == "before\nafter\nrestored\n"
