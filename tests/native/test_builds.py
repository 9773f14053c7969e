"""The C++ self-check (native/checks), on the CPUs and under the tools that Python cannot use."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from numadeck import _native

pytestmark = pytest.mark.slow
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")

ROOT = Path(__file__).parents[2]
# `make fuzz` asks for more.
MODELS = os.environ.get("FUZZ_MODELS", "12")
# Unrolled, imitated or instrumented kernels take minutes to compile, and compute the same.
ROLLED = "-O1 -DNUMADECK_UNROLL="


def build(name, flags="-O2", **options):
    folder = ROOT / "build" / f"checks-{name}"
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    options |= {"NUMADECK_PYTHON": "OFF", "NUMADECK_WERROR": "ON", "CMAKE_CXX_FLAGS": flags}
    defines = [f"-D{key}={value}" for key, value in options.items()]
    subprocess.run([cmake, "-S", ROOT / "native", "-B", folder, *defines], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    return folder / "numadeck_checks"


def checked_sets(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr[:8000]
    return [line.removeprefix("checked ") for line in result.stdout.splitlines()]


@on_x86
def test_x86_sets_that_this_cpu_may_lack_match_the_reference():
    program = build("simde", ROLLED, NUMADECK_SIMDE="ON")
    assert checked_sets(program, "2") == ["avx512_vnni", "avx_vnni", "avx2", "portable"]


@on_x86
@pytest.mark.parametrize(
    ("cpu", "expected"), [("qemu64", ["portable"]), ("Haswell", ["avx2", "portable"])]
)
def test_older_cpus_run_only_what_they_have_and_need_no_numa_calls(cpu, expected):
    program = build("fallback", NUMADECK_NO_NUMA="ON")
    assert checked_sets("qemu-x86_64", "-cpu", cpu, program, "1") == expected


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("max", ["neon_i8mm", "neon_dotprod", "portable"]),
        ("neoverse-n1", ["neon_dotprod", "portable"]),
        ("cortex-a53", ["portable"]),
    ],
)
def test_arm_sets_match_the_reference(cpu, expected):
    program = build(
        "arm",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
    )
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
    assert checked_sets(*emulator, program, "2") == expected


def test_pool_and_barriers_have_no_data_race():
    program = build("thread", f"{ROLLED} -g1 -fsanitize=thread")
    # Older sanitizer runtimes cannot cope with newer kernels' address randomisation.
    assert checked_sets("setarch", "-R", program, "3") == _native.supported_isas()


def test_fuzzed_models_stay_within_their_memory():
    program = build(
        "address", f"{ROLLED} -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    )
    assert checked_sets("setarch", "-R", program, MODELS) == _native.supported_isas()
