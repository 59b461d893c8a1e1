import shutil
import subprocess

import pytest

from tests.tool import ROOT


def _require_tools():
    for tool in ("c++", "cmake", "make"):
        if not shutil.which(tool):
            pytest.skip(f"the C++ programs need {tool}")


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The folder of the programs that make.sh builds, with no warning."""
    _require_tools()
    copy = tmp_path_factory.mktemp("release") / "cpp"
    shutil.copytree(ROOT / "cpp", copy, ignore=shutil.ignore_patterns("bin", "build"))
    made = subprocess.run(["bash", copy / "make.sh"], capture_output=True, text=True)
    assert (made.returncode, made.stderr) == (0, "")
    return copy / "bin"


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """The folder of the programs and their unit tests, built with the sanitizers."""
    _require_tools()
    build = tmp_path_factory.mktemp("sanitized")
    subprocess.run(
        ["cmake", "-S", ROOT / "cpp", "-B", build, "-DMC2_STRICT=ON", "-DCMAKE_BUILD_TYPE=None"], check=True
    )
    subprocess.run(["cmake", "--build", build, "-j2", "--target", "all", "mc2_tests"], check=True)
    return build
