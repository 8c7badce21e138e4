"""package.xml and tools/requirements-colcon.txt must install what the code imports."""

import re
import sys
import tomllib
from xml.etree import ElementTree

import pytest
from support.common import ROOT_DIRECTORY

from fisheye_perception import __version__

MANIFEST = ElementTree.parse(ROOT_DIRECTORY / "package.xml").getroot()
RUNTIME_KEYS = {element.text for tag in ("depend", "exec_depend") for element in MANIFEST.iter(tag)}
TEST_KEYS = {element.text for element in MANIFEST.iter("test_depend")}
REQUIREMENTS = (ROOT_DIRECTORY / "tools/requirements-colcon.txt").read_text().splitlines()
# The rosdep key or distribution that provides a module, where its name is another.
PROVIDER_NAMES = {
    "PIL": "pil",
    "backports": "backports.zstd",
    "cv2": "opencv",
    "paho": "paho-mqtt",
    "prometheus_client": "prometheus-client",
    "pydantic_core": "pydantic",
    "ruamel": "ruamel.yaml",
    "tf2_ros": "tf2_ros_py",
    "werkzeug": "flask",
}
LOCAL_MODULES = {"fisheye_perception", "support"}
# Commands name their missing extra, and tests skip without it.
EXTRA_MODULES = {
    *("anny", "google", "huggingface_hub", "matplotlib", "numba"),
    *("onnx", "playwright", "safetensors", "timm", "torch", "trackeval", "transformers"),
}


def get_distribution_name(requirement):
    return re.match(r"[\w.-]*", requirement)[0]


def get_rosdep_key(requirement):
    name = get_distribution_name(requirement)
    return "python3-" + {"opencv-python-headless": "opencv", "pillow": "pil"}.get(name, name)


def find_imported_modules(directory):
    pattern = re.compile(r"(?m)^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )")
    sources = (path.read_text(encoding="utf-8") for path in directory.rglob("*.py"))
    return {"".join(names) for source in sources for names in pattern.findall(source)}


def test_ros_package_has_the_version_of_the_library():
    assert MANIFEST.findtext("version") == __version__


def test_rosdep_does_not_run_pip_on_the_system_python():
    assert [key for key in RUNTIME_KEYS | TEST_KEYS if key.endswith("-pip")] == ["python3-pip"]


def test_each_dependency_of_the_wheel_comes_from_rosdep_or_the_requirements():
    project = tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text())["project"]
    expected = [
        requirement
        for requirement in project["dependencies"]
        if get_rosdep_key(requirement) not in RUNTIME_KEYS
    ]

    assert [line for line in REQUIREMENTS if not line.startswith("#")] == expected


@pytest.mark.parametrize(
    ("directory", "keys"),
    [
        ("fisheye_perception", RUNTIME_KEYS),
        ("launch", RUNTIME_KEYS),
        ("test", RUNTIME_KEYS | TEST_KEYS),
    ],
    ids=["package", "launch", "test"],
)
def test_every_imported_module_is_declared(directory, keys):
    provided_names = {key.removeprefix("python3-") for key in keys}
    provided_names |= set(map(get_distribution_name, REQUIREMENTS))
    modules = find_imported_modules(ROOT_DIRECTORY / directory)
    modules -= sys.stdlib_module_names | {"compression"} | LOCAL_MODULES | EXTRA_MODULES

    assert modules
    assert {PROVIDER_NAMES.get(module, module) for module in modules} - provided_names == set()
