"""Tests that need a package which a machine may lack. They are skipped there, and with CI set they fail.

Importing one, here or under `run_python`, is enough to say so. Any other use calls `require`.
"""

import importlib.util
import os

import pytest

PACKAGES = {
    *("torch", "triton", "scipy", "mpi4py", "pygraphviz", "playwright", "build"),
    *("PIL", "tqdm", "mlxtend", "matplotlib", "huggingface_hub", "keras", "lasagne", "h5py", "yaml"),
    *("onnx", "onnxruntime", "onnxscript", "transformers", "soundfile", "pyopencl"),
}


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*packages):
    for name in packages:
        if not importlib.util.find_spec(name):
            lacking(f"{name} is not installed")


def skip_if_lacking(report, error):
    """Turn a failure to import one of the packages into a skip."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error and (error.name or "").partition(".")[0]
    if package in PACKAGES and report.failed and not os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "skipped",
            (report.fspath, 0, f"Skipped: {package} is not installed"),
        )
    return report


def downloaded(model, file):
    """The path of a published model's file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, file)
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        lacking(f"{model} cannot be downloaded: {error}")
