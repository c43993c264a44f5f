import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from zerocore.accelerator import BuildTarget, get_accelerator
from zerocore.cli import report
from zerocore.log import warn_once
from zerocore.op_builder import CPUAdamBuilder, ScaleBuilder, builders, host_library, ops_for
from zerocore.op_builder.host_ops import HostOps

HOST = torch.device("cpu")
BASELINE = BuildTarget("cpu", vector_instructions="baseline")


@pytest.fixture
def new_process(monkeypatch):
    """Forgets what has been loaded and said."""
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    caches = (ops_for, builders._kernels, warn_once)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A source that builds in no time, for tests of the cache."""
    path = tmp_path / "csrc" / "small.cpp"
    path.parent.mkdir()
    path.write_text('extern "C" int answer() { return 1; }')
    monkeypatch.setattr(host_library, "SOURCE_DIRECTORY", path.parent)
    monkeypatch.setattr(host_library, "SOURCE", path)
    return path


def test_ranks_can_build_at_once(cache, monkeypatch):
    # Optimizing is most of a build's time, and test_kernels.py runs the optimized library.
    monkeypatch.setattr(host_library, "_FLAGS", [*host_library._FLAGS, "-O0"])
    with ThreadPoolExecutor(2) as pool:
        libraries = list(pool.map(host_library.load, [BASELINE] * 2))
    assert [HostOps(each).sum_squares([torch.ones(3)]).item() for each, _ in libraries] == [3, 3]
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_a_cached_library_needs_no_compiler(cache, source, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    host_library.load(BASELINE)
    monkeypatch.setenv("PATH", "")
    assert host_library.load(BASELINE)[0].answer() == 1


def test_a_changed_source_is_built_again(cache, source):
    assert host_library.load(BASELINE)[0].answer() == 1
    source.write_text(source.read_text().replace("1", "2"))
    assert host_library.load(BASELINE)[0].answer() == 2


def test_a_damaged_library_is_built_again(cache, source, tmp_path, monkeypatch):
    host_library.load(BASELINE)
    other_cache = shutil.copytree(cache, tmp_path / "other")
    (library,) = other_cache.iterdir()
    library.write_bytes(b"")
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", str(other_cache))
    assert host_library.load(BASELINE)[0].answer() == 1
    assert library.stat().st_size > 0


def test_a_cache_that_cannot_be_written(cache, source):
    cache.write_text("a file in the way")
    assert host_library.load(BASELINE)[0].answer() == 1


def test_a_compiler_without_openmp(cache, source):
    source.write_text(f"#ifdef _OPENMP\n#error no OpenMP\n#endif\n{source.read_text()}")
    library, description = host_library.load(BASELINE)
    assert library.answer() == 1
    assert "one thread" in description


def test_a_compile_error_is_quoted(cache, source):
    source.write_text("#error too old")
    with pytest.raises(host_library.BuildError, match=r"too old.*name one in CXX"):
        host_library.load(BASELINE)


def test_without_a_compiler_the_reference_runs_after_one_warning(new_process, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert ops_for(HOST).sum_squares([torch.ones(3)]).item() == 3
    assert not CPUAdamBuilder().is_compatible()
    (warning,) = capsys.readouterr().err.splitlines()
    assert "no-such-compiler" in warning
    assert "Install g++" in warning


def test_the_build_variable_makes_a_fallback_an_error(new_process, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv(CPUAdamBuilder.BUILD_VAR, "1")
    with pytest.raises(RuntimeError, match="DS_BUILD_CPU_ADAM=1 requires a kernel"):
        ops_for(HOST)


def test_a_device_without_kernels_gets_the_reference():
    meta = torch.device("meta")
    assert ScaleBuilder(meta).choose().implementation == "torch"
    assert ops_for(meta).sum_squares([torch.ones(3, device=meta)]).device == meta


def test_deepspeeds_builder_methods():
    accelerator = get_accelerator()
    builder = accelerator.create_op_builder("CPUAdamBuilder")
    assert type(builder) is accelerator.get_op_builder("CPUAdamBuilder") is CPUAdamBuilder
    assert builder.is_compatible()
    assert builder.load() == ops_for(HOST).adam
    assert builder.absolute_name().endswith(".cpu_adam")
    assert "-O2" in builder.cxx_args()
    (source,) = map(Path, builder.sources())
    assert source.is_file() and builder.include_paths() == [str(source.parent)]
    assert accelerator.create_op_builder("AsyncIOBuilder") is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "adam cpu C++"),
        ({"ZEROCORE_REFERENCE_OPS": "1"}, "adam cpu torch ZEROCORE_REFERENCE_OPS=1"),
        ({"CXX": "no-such-compiler"}, "adam cpu torch the C++ compiler did not run"),
    ],
)
def test_report_says_what_each_op_gets_and_why(
    new_process, monkeypatch, capsys, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert report.main([]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert expected in output
    assert f"cores {get_accelerator().usable_cores()} usable" in output
