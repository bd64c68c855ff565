"""Which tests run: the quick ones by default, all with `--all`. With `--strict-skips`, a skip needs a good reason."""

import re

import pytest

# What no machine can install: hardware, rights, downloads that are refused, and references that are not published.
_UNAVOIDABLE = re.compile(
    "needs an NVIDIA GPU|needs libtpu|has an accelerator|the right to make namespaces|hub did not serve it"
    "|in the folder MESHWRIGHT_TEST_SHARED|needs JAX 0.12"
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the slow tests.")
    parser.addoption("--strict-skips", action="store_true", help="Fail a test that skips for want of a program.")


def pytest_collection_modifyitems(config, items):
    """A slow test that is asked for by name, with -k or ::, runs anyway."""
    is_named = config.option.keyword or any("::" in each for each in config.args)
    if not (config.getoption("--all") or is_named):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def _fail_if_avoidable(report, config):
    if report.skipped and config.getoption("--strict-skips") and not _UNAVOIDABLE.search(str(report.longrepr)):
        report.outcome = "failed"
        report.longrepr = f"An unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_avoidable((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_avoidable((yield), collector.config)
