"""Markdown tables, and the line that says what they were measured on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np


def row(*cells):
    def text(cell):
        return f"{cell:.2f}" if isinstance(cell, float | np.floating) else str(cell)

    return "| " + " | ".join(map(text, cells)) + " |"


def header(*titles):
    return row(*titles) + "\n" + "|---" * len(titles) + "|"


def geometric_mean(rows):
    return np.exp(np.log(np.array(rows, float)).mean(0))


def machine():
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "optax", "scipy", "optimistix", "flax", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    processor = platform.processor()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    hardware = f"{processor}, {os.cpu_count()} cores; device: {jax.devices()[0].device_kind}"
    return f"{hardware}; {', '.join(versions)}"
