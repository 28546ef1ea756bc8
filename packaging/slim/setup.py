"""continuum-runtime-slim: the same code, with no C kernels and few dependencies.

All that it says of itself is read from the project's pyproject.toml, so the two cannot drift.
"""

import re
import shutil
import tomllib
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.sdist import sdist

# A source distribution has its own copy. Links would not survive a clone on Windows.
ROOT = Path("source") if Path("source").is_dir() else Path("../..")
OUTER = ["backends", "migrations"]

settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
project, tools = settings["project"], settings["tool"]["setuptools"]


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


# An extra that names one of the whole distribution's dependencies takes it out of this one.
bounds = {name_of(requirement): requirement for requirement in project["dependencies"]}
extras = {
    extra: [bounds.get(requirement, requirement) for requirement in requirements]
    for extra, requirements in project["optional-dependencies"].items()
    if extra != "dev"
}
optional = {requirement for requirements in extras.values() for requirement in requirements}
entry_points = {"console_scripts": project["scripts"], **project["entry-points"]}

inner = find_packages(ROOT, include=["continuum*"], exclude=[f"continuum.{n}*" for n in OUTER])
outer = find_packages(ROOT, include=[f"{name}*" for name in OUTER])


class SelfContained(sdist):
    def make_release_tree(self, base_dir, files):
        shared = {Path(file) for file in files if Path(file).is_relative_to(ROOT)}
        super().make_release_tree(base_dir, [file for file in files if Path(file) not in shared])
        for file in shared | {ROOT / "pyproject.toml", ROOT / "README.md"}:
            copy = Path(base_dir, "source", file.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


setup(
    name=f"{project['name']}-slim",
    version=project["version"],
    description=project["description"],
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[*(r for r in bounds.values() if r not in optional), *extras["server"]],
    extras_require=extras,
    entry_points={
        group: [f"{name} = {target}" for name, target in points.items()]
        for group, points in entry_points.items()
    },
    packages=[*inner, *(f"continuum.{name}" for name in outer)],
    package_dir={name: (ROOT / folder).as_posix() for name, folder in tools["package-dir"].items()},
    package_data={"": tools["package-data"]["*"]},
    cmdclass={"sdist": SelfContained},
)
