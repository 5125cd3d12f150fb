"""Every `async def` test runs on asyncio's loop and on uvloop, and fails if the loop logs an error."""

import asyncio
import importlib.util
import inspect
import zlib

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": asyncio.new_event_loop}
if importlib.util.find_spec("uvloop"):
    import uvloop

    LOOPS["uvloop"] = uvloop.new_event_loop
if hasattr(asyncio, "eager_task_factory"):
    LOOPS["eager"] = eager_loop


# A closed Dask client can leave one of Tornado's timeouts behind, which is logged in whichever test collects it.
LEFT_BY_DASK = "Future exception was never retrieved\nfuture: <Future finished exception=TimeoutError('Timeout')"


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": LOOPS["asyncio"]} if item.get_closest_marker("one_loop") else LOOPS


def pytest_addoption(parser):
    parser.addoption("--every-line", action="store_true", help="interleave at every line, not at a sample of them")
    parser.addoption("--every-row", action="store_true", help="run every row of the op table in the `sampled` tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "one_loop: a slow async test that runs on asyncio's own loop only")
    config.addinivalue_line("markers", "sampled(n): without --every-row, only one case in n runs")


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        marker = item.get_closest_marker("sampled")
        return marker is None or zlib.crc32(item.name.encode()) % marker.args[0] == 0

    if not config.getoption("--every-row"):
        items[:] = filter(is_chosen, items)


@pytest.fixture(autouse=True)
def loop_logs_no_error(request, caplog):
    yield
    if inspect.iscoroutinefunction(request.function):
        records = [record for record in caplog.get_records("call") if record.name == "asyncio"]
        errors = [record.getMessage() for record in records if record.levelname == "ERROR"]
        assert not [error for error in errors if not error.startswith(LEFT_BY_DASK)]
