"""The package layout. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# ops/ and cuda_templates/ stand at the top of the repository, and install inside graphc.
MOVED = {"graphc.ops": "ops", "graphc.cuda_templates": "cuda_templates"}

setup(
    packages=sorted({*find_packages(include=["graphc", "graphc.*"]), *MOVED}),
    package_dir={"graphc": "graphc", **MOVED},
    package_data={
        "graphc": ["py.typed"],
        "graphc.backends": ["templates/*"],
        "graphc.backends.cpu": ["templates/*"],
        "graphc.runtime": ["c/*"],
        "graphc.compat": ["templates/*"],
        "graphc.exporting": ["templates/*"],
        "graphc.inspect": ["templates/*"],
        "graphc.cuda_templates": ["*.j2", "*.cuh"],
    },
    include_package_data=False,
)
