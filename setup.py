"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"].split(),
    license="Apache-2.0",
    classifiers=["Programming Language :: Python :: 3", "Typing :: Typed"],
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["tensorkit", "tensorkit.*"]),
    package_data={"tensorkit": ["py.typed"]},
    install_requires=settings["requirements"].split(),
    extras_require={"dev": settings["dev_requirements"].split()},
    # nbdev finds the targets of its cross-references through this entry point.
    entry_points={"nbdev": ["tensorkit = tensorkit._modidx:d"], "console_scripts": settings["console_scripts"].split()},
)
