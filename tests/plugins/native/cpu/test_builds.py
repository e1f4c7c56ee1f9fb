"""Builds other than this machine's usual one, and our declarations against ONNX Runtime's header."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from mamba3_plugins.native.cpu import library
from mamba3_plugins.scan.shape import LayerShape
from mamba3_plugins.tensorrt.fields import Layer
from tests.plugins.native.cpu.graphs import (
    BOUND,
    INTEGERS,
    WEIGHT_TYPES,
    flat,
    linear_node,
    model,
    random_blocks,
    random_params,
    reference_scan,
    scan_node,
)
from tests.plugins.shapes import MIMO, SISO, SMALL
from tests.support import ROOT, error

HEADERS = os.environ.get("MAMBA3_TEST_ONNXRUNTIME")  # the folder of onnxruntime_c_api.h
ARM_COMPILER, ARM_LIBRARIES = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu/lib"
# ONNX Runtime's wheel for Arm, which .ci/run unpacks here.
ARM_WHEEL = Path(sys.prefix) / "onnxruntime-aarch64"
SAMPLE = ROOT / "samples" / "onnxruntime-cpp"
SHAPES = [
    SISO,
    MIMO,
    LayerShape(6, 5, 7, 3, groups=2, out_norm=True, a_activation="softplus"),
    LayerShape(3, 27, 22, 5, rank=3, is_mimo=True, out_norm=True),
    LayerShape(2, 16, 16, 0),
]
BITS = [None, None, None, 4, 8]  # of each shape's linear layer, if it is quantised


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.mark.skipif(not HEADERS, reason="MAMBA3_TEST_ONNXRUNTIME is not set")
def test_every_declaration_has_the_real_headers_position_type_and_value(tmp_path):
    ours = (library.SOURCES / "ort_api.h").read_text()
    lines = [f"NUMBER({name})" for name in re.findall(r"(\w+) = \d+", ours)]
    lines += [f"NUMBER(sizeof({name}))" for name in re.findall(r"enum (\w+)", ours)]
    lines += ["TYPE(decltype(&OrtGetApiBase))", "MEMBER(OrtCustomOp, version)"]
    for struct, body in re.findall(r"struct (\w+) \{(.*?)\};", ours, re.S):
        lines += [f"MEMBER({struct}, {name})" for name in re.findall(r"\(\*([A-Z]\w+)\)", body)]
    assert len(lines) > 70
    (tmp_path / "main.cpp").write_text(
        "#include <cstdio>\n#include <typeinfo>\n"
        '#define NUMBER(x) printf("%s %d\\n", #x, int(x));\n'
        '#define TYPE(x) printf("%s %s\\n", #x, typeid(x).name());\n'
        "#define MEMBER(s, m) NUMBER(__builtin_offsetof(s, m)) TYPE(decltype(s::m))\n"
        f"int main() {{ {' '.join(lines)} }}"
    )

    def printed(header):
        output_of(*library.compiler(), "-std=c++17", "-include", header, "main.cpp", cwd=tmp_path)
        return output_of(tmp_path / "a.out").decode().splitlines()

    assert printed(library.SOURCES / "ort_api.h") == printed(Path(HEADERS) / "onnxruntime_c_api.h")
    output_of(*library.compiler(), "-std=c++17", "-fsyntax-only", f"-I{HEADERS}", SAMPLE / "main.cpp")


def check_through_the_sample(folder, runner=(), environment=None):
    """Every shape, behind a linear layer, as two scans and then five steps, on one thread and on three."""
    random, nodes, constants, wanted, sizes = np.random.default_rng(0), [], {}, [], []
    frames = random.standard_normal((1, 75, 75), np.float32)
    for i, shape in enumerate(SHAPES):
        dtype, bits, params = WEIGHT_TYPES[i % 3], BITS[i], random_params(shape, random)
        if bits:
            stored, constants[f"scales{i}"], weight = random_blocks(random, shape.width, 75, bits, 32, dtype)
        else:
            stored = weight = (random.standard_normal((shape.width, 75)) / 9).astype(dtype)
        constants |= {f"w{i}": stored, f"params{i}": flat(params)}
        nodes += [
            linear_node(["x", f"w{i}", "", f"scales{i}" if bits else ""], f"proj{i}", bits=bits),
            scan_node(shape, f"proj{i}", f"params{i}", f"y{i}", i),
        ]
        wanted.append(reference_scan(frames @ weight.astype(np.float64).T, params, shape)[0][0])
        sizes += [1, *(np.prod(size) for size in shape.state.values())]
    nodes.append(make_node("Concat", [f"y{i}" for i in range(len(SHAPES))], ["y"], axis=2))
    graph = model(nodes, ["x", *INTEGERS], constants)
    notes = {"input": "x", "frame": "75", "output": "y", "state": " ".join(map(str, sizes))}
    onnx.helper.set_model_props(graph, {f"mamba3.{key}": value for key, value in notes.items()})
    onnx.save(graph, folder / "model.cpu.onnx")
    shutil.copy(library.SOURCES / "ort_api.h", folder)
    output_of(
        "bash", SAMPLE / "build.sh", folder, env=os.environ | {"PYTHON": sys.executable} | (environment or {})
    )
    one, three = (
        output_of(*runner, folder / "stream", folder, "35", n, input=frames.tobytes()) for n in "13"
    )
    assert one == three
    got = np.frombuffer(one, np.float32).reshape(75, -1)
    for part, want in zip(np.split(got, np.cumsum([x.inner for x in SHAPES[:-1]]), 1), wanted, strict=True):
        assert max(error(part[:70], want[:70]), error(part[70:], want[70:])) < BOUND


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64") and ARM_WHEEL.exists()),
    reason="needs qemu-user, g++-aarch64-linux-gnu and ONNX Runtime for Arm: see .ci/run",
)
def test_the_arm_build_is_right_on_arms_onnxruntime_under_emulation(tmp_path):
    (tmp_path / library.NAME).write_bytes(library.build("baseline", [ARM_COMPILER]))
    environment = {"CXX": ARM_COMPILER, "ONNXRUNTIME_LIB": str(ARM_WHEEL / "onnxruntime" / "capi")}
    # The emulator looks for files here first. ONNX Runtime crashes if /proc/cpuinfo describes an x86.
    (tmp_path / "lib").symlink_to(ARM_LIBRARIES)
    (tmp_path / "proc").mkdir()
    core = "CPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\nCPU part: 0xd08\nCPU revision: 3\n"
    (tmp_path / "proc" / "cpuinfo").write_text(
        "".join(f"processor: {i}\n{core}\n" for i in range(os.cpu_count()))
    )
    check_through_the_sample(tmp_path, ["qemu-aarch64", "-cpu", "cortex-a72", "-L", tmp_path], environment)


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clangs_build_is_right(tmp_path):
    (tmp_path / library.NAME).write_bytes(library.build(library.supported_instructions()[0], ["clang++"]))
    check_through_the_sample(tmp_path)


@pytest.mark.large
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX-512 is x86's")
def test_the_avx512_build_is_right_or_refuses_this_processor(tmp_path, capfd):
    (tmp_path / library.NAME).write_bytes(library.cached_build("avx512"))
    if "avx512" in library.supported_instructions():
        return check_through_the_sample(tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as caught:
        check_through_the_sample(tmp_path)
    assert caught.value.returncode == 1 and "this processor lacks" in capfd.readouterr().err


@pytest.mark.large
def test_the_kernels_and_the_parser_are_clean_under_the_sanitizers(tmp_path):
    features = library.INSTRUCTIONS[library.supported_instructions()[0]]
    flags = [
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        *(f"-m{x}" for x in features),
    ]
    source = Path(__file__).with_name("sanitized.cpp")
    output_of(*library.compiler(), "-std=c++17", *flags, f"-I{library.SOURCES}", source, cwd=tmp_path)
    assert 2000 < int(output_of(tmp_path / "a.out", Layer(SMALL, "f32", 0).encode()).split()[1]) < 3000
