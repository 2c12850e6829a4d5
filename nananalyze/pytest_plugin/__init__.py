"""`pytest --nananalyze`. Every pytest in the environment loads this file, so it imports nothing until it is asked."""

from __future__ import annotations  # an old pytest lacks some of these names

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nananalyze")
    group.addoption(
        "--nananalyze", action="store_true", help="Record each test, and name the inf or nan behind a failure."
    )
    group.addoption(
        "--nananalyze-dir",
        metavar="FOLDER",
        help="Where the traces of failed tests go. Default: nananalyze-traces in the rootdir.",
    )
    group.addoption(
        "--nananalyze-flags",
        metavar="FLAGS",
        default="",
        help="Flags of `nananalyze run`, as in --nananalyze-flags='--keep-last 3'.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_nananalyze: run this test unrecorded, also under --nananalyze")
    if config.getoption("nananalyze"):
        from nananalyze.pytest_plugin.hooks import Hooks
        from nananalyze.pytest_plugin.summary import Summary

        config.pluginmanager.register(Hooks(config))
        config.pluginmanager.register(Summary())
