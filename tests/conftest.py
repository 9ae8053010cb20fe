import sys

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "posix: needs what Windows lacks, and is left out there")


def pytest_collection_modifyitems(config, items):
    if sys.platform == "win32":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("posix")])
        items[:] = [item for item in items if not item.get_closest_marker("posix")]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def _forbid_skip(config, report):
    # Other projects' recordings cannot be installed, so they may be missing anywhere.
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and config.getoption("--no-skips") and "recordings" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))
