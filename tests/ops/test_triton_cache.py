import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from triton import knobs

from zerocore.accelerator import BuildTarget
from zerocore.op_builder import ScaleBuilder
from zerocore.op_builder.triton_cache import own_cache


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME", "ZEROCORE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def chosen():
    with own_cache():
        return Path(knobs.cache.dir)


def test_a_compile_needs_no_home(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file in the way")
    monkeypatch.setitem(vars(knobs.cache), "home_dir", str(tmp_path / "home"))
    assert next(ScaleBuilder.compile_for(BuildTarget.for_gpu_architecture("sm_90"))).error is None
    assert len(list(tmp_path.glob("zerocore-triton-*/*/scale.cubin"))) == 1


def test_the_scripts_own_cache_stays_even_after_an_error():
    before = knobs.cache.dir, dict(os.environ)
    with pytest.raises(ZeroDivisionError), own_cache():
        assert knobs.cache.dir != before[0]
        raise ZeroDivisionError
    assert (knobs.cache.dir, dict(os.environ)) == before


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME", "ZEROCORE_CACHE_DIR"])
def test_the_users_choice_holds(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "named"))
    assert chosen().is_relative_to(tmp_path / "named")


def test_nodes_share_no_folder(monkeypatch):
    here = chosen()
    assert chosen() == here
    monkeypatch.setattr("socket.gethostname", lambda: "another-node")
    assert chosen() != here


@pytest.mark.parametrize("flaw", ["open to all", "a link", "a file", "noexec", "read-only"])
def test_an_unfit_folder_is_passed_over(tmp_path, monkeypatch, flaw):
    first = chosen()
    assert first.parent == tmp_path
    if flaw == "open to all":
        first.chmod(0o777)
    elif flaw == "a link":
        first.symlink_to(first.rename(tmp_path / "elsewhere"))
    elif flaw == "a file":
        first.rmdir()
        first.touch()
    elif flaw == "noexec":
        flags = {first: os.ST_NOEXEC}
        monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=flags.get(path, 0)))
    else:  # Permissions would not stop root.
        monkeypatch.setattr(os, "access", lambda path, _: path != first)
    assert chosen() == tmp_path / "home" / "zerocore" / first.name


def test_with_only_other_users_folders_triton_chooses(monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert chosen() == Path(knobs.cache.dir)
