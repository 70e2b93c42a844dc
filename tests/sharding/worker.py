"""One process with eight CPU devices, so that the other tests keep their one."""

import concurrent.futures
import functools
import importlib
import inspect
import multiprocessing
import os
import traceback

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support import codegen

AUTO, EXPLICIT = "Auto", "Explicit"


def make_mesh(kind=AUTO, devices=None, **sizes):
    devices = np.array(devices or jax.devices()[: np.prod([*sizes.values()])])
    devices = devices.reshape(*sizes.values())
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=(AxisType[kind],) * len(sizes))


def on_eight_devices(test):
    """Runs a test in that process. Its arguments must pickle."""

    @functools.wraps(test)
    def remotely(**arguments):
        try:
            job = _worker().submit(_run, test.__module__, test.__name__, arguments)
            outcome, text = job.result()
        except concurrent.futures.BrokenExecutor:
            _worker.cache_clear()
            raise
        if outcome:
            getattr(pytest, outcome)(text)

    return remotely


@functools.cache
def _worker():
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, initializer=_start)


def _start():
    os.environ["PJRT_NPROC"] = "32"  # The TPU interpreter blocks a thread for each device.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)


def _run(module, name, arguments):
    test = getattr(importlib.import_module(module), name)
    marks = [mark.name for mark in getattr(test, "pytestmark", [])]
    try:
        with codegen.compiling(quickly="optimized" not in marks):
            inspect.unwrap(test)(**arguments)
    except pytest.skip.Exception as skipped:
        return "skip", str(skipped)
    except (Exception, pytest.fail.Exception):
        return "fail", traceback.format_exc()
    return None, None
