"""The few parts of `pkg_resources` that old libraries call as they are imported."""

from __future__ import annotations

import re
from importlib import metadata, resources
from types import SimpleNamespace

from graphc.compat.importer import THEANO_VERSION

DistributionNotFound = metadata.PackageNotFoundError


def get_distribution(name: str) -> SimpleNamespace:
    own = metadata.distribution("graphc" if (is_theano := name.lower() == "theano") else name)
    version = THEANO_VERSION if is_theano else own.version
    location = str(own.locate_file(""))
    return SimpleNamespace(
        project_name=name, version=version, parsed_version=parse_version(version), location=location
    )


def parse_version(version: str) -> tuple[tuple[int, ...], int, int]:
    """A key that orders releases, with `dev`, `a`, `b` and `rc` before their release and `post` after it."""
    if not (match := re.match(r"v?(\d+(?:\.\d+)*)[-_.]?(dev|a|b|rc|post)?[a-z]*[-_.]?(\d*)", version)):
        raise ValueError(f"{version!r} is not a version")
    release = re.sub(r"(\.0+)+$", "", match[1])
    stage = ("dev", "a", "b", "rc", None, "post").index(match[2])
    return tuple(map(int, release.split("."))), stage, int(match[3] or 0)


def resource_filename(package: str, resource: str) -> str:
    return str(resources.files(package) / resource)
