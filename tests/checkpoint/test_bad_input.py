"""Damaged checkpoints and wrong calls get an error that names the cause, and change nothing."""

import argparse
import datetime
import json
import os
import random
import time
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
import torch
import torch.distributed as dist
import xxhash

from tests.checkpoint.runs import assert_same, files_in, save_trained, started, state_of, train
from tests.parity import config_for
from tests.ranks import logged
from zerocore.cli.main import main
from zerocore.errors import CheckpointError, RankMismatchError, UsageError


def refusals(folder, damages):
    """Apply each (file, function of its bytes) in turn, and return the loads' errors."""
    errors = []
    with started(config_for(3), seed=1) as engine:
        train(engine, 1)
        before = state_of(engine), torch.get_rng_state()
        for path, damage in damages:
            if dist.get_rank() == 0:
                content = path.read_bytes()
                path.write_bytes(damage(content)) if damage else path.unlink()
            dist.barrier()
            with pytest.raises(CheckpointError) as caught:
                engine.load_checkpoint(folder)
            errors.append(str(caught.value))
            if dist.get_rank() == 0:
                path.write_bytes(content)
        assert_same((state_of(engine), torch.get_rng_state()), before)
    return errors


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def rewritten(edit):
    """Edit a manifest, and give it the checksum that docs/checkpoints.md describes."""

    def rewrite(data):
        content = json.loads(edit(data.decode()))
        del content["checksum"], content["version"]
        text = json.dumps(content, sort_keys=True, separators=(",", ":"))
        checksum = xxhash.xxh3_64_hexdigest(text.encode())
        return json.dumps({**content, "version": 1, "checksum": checksum}).encode()

    return rewrite


def test_a_flipped_bit_or_a_short_or_missing_file_is_named(ranks, tmp_path):
    ranks(2).run(save_trained, tmp_path)
    generator, damages = random.Random(0), []
    for path in sorted(path for path in tmp_path.glob("*/**/*") if path.is_file()):
        size = path.stat().st_size
        positions = [0, 8, size - 1, *generator.sample(range(size), 10)]
        damages += [(path, flip(position)) for position in positions]
        damages += [(path, cut) for cut in (None, lambda d: d[:-1], lambda d: b"")]
    assert len({path for path, _ in damages}) == 3
    for errors in ranks(2).run(refusals, tmp_path, damages):
        assert [e for (path, _), e in zip(damages, errors, strict=True) if str(path) not in e] == []


def test_latest_and_the_manifest(ranks, tmp_path):
    ranks(1).run(save_trained, tmp_path)
    latest, manifest = tmp_path / "latest", tmp_path / "global_step3" / "manifest.json"
    cases = {
        "'global_step9', which": (latest, lambda _: b"global_step9\n"),
        "can be loaded: global_step3": (latest, lambda _: b"other"),
        "does not name a folder inside": (latest, lambda _: b"../elsewhere"),
        "The tag ''": (latest, lambda _: b""),
        "version 3": (manifest, lambda data: data.replace(b'"version":1', b'"version":3')),
        "is damaged": (manifest, lambda _: b"[1]"),
        "'^generation": (
            manifest,
            rewritten(lambda s: s.replace('"generation-', '"../generation-')),
        ),
        "'^rank": (manifest, rewritten(lambda s: s.replace('"rank0', '"/rank0'))),
        "not a listed file": (manifest, rewritten(lambda s: s.replace(',"rank0', ',"../rank0'))),
    }
    errors = ranks(1).run(refusals, tmp_path, list(cases.values()))[0]
    assert [e for expected, e in zip(cases, errors, strict=True) if expected not in e] == []


def test_without_latest_nothing_is_loaded(ranks, tmp_path):
    def run():
        with started(config_for(2)) as engine, logged() as messages:
            engine.save_checkpoint(tmp_path, "runs/best", save_latest=False)
            assert engine.load_checkpoint(tmp_path) == (None, None)
            assert engine.load_checkpoint(tmp_path / "absent") == (None, None)
            assert engine.load_checkpoint(tmp_path, "runs/best")[0]
            assert engine.load_checkpoint(tmp_path / "runs/best")[0]
        return messages

    assert f"{tmp_path}/latest does not exist" in ranks(2).run(run)[0][0]


def plain_values():
    return [
        *(Path("data/é"), PureWindowsPath("c:/data"), b"", b"\xff", 1j, 2**80, range(1, 9, 2)),
        *(slice(1, None), {1}, frozenset({1}), Decimal("0.10"), Fraction(1, 3), UUID(int=7)),
        *(datetime.date(2024, 2, 29), datetime.time(1, 2), datetime.timedelta(hours=1)),
        datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc),
        datetime.datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Paris")),
        *(deque([1.5, Path("a")], maxlen=3), Counter("aab"), OrderedDict(a=1), time.gmtime(0)),
        *(defaultdict(list, a=[1]), defaultdict(int, a=1), defaultdict(None)),
        *(SimpleNamespace(out=Path("out")), argparse.Namespace(lr=0.1)),
    ]


def test_plain_values_need_no_trust(ranks, tmp_path):
    def run():
        loop = []
        loop.append(loop)
        with started(config_for(2)) as engine:
            engine.save_checkpoint(tmp_path, client_state={"values": plain_values(), "loop": loop})
            loaded = engine.load_checkpoint(tmp_path)[1]
        assert repr(loaded["values"]) == repr(plain_values())
        assert loaded["loop"][0] is loaded["loop"]

    ranks(1).run(run)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def test_pickled_code_runs_only_if_it_is_trusted(ranks, tmp_path):
    def run():
        with started(config_for(2)) as engine:
            engine.save_checkpoint(tmp_path, client_state={"x": MakesAFolder(tmp_path / "ran")})
            with pytest.raises(CheckpointError, match=r"client_state .*os.makedirs.*trust_pickles"):
                engine.load_checkpoint(tmp_path)
            assert not (tmp_path / "ran").exists()
            engine.load_checkpoint(tmp_path, trust_pickles=True)
            assert (tmp_path / "ran").exists()

    ranks(1).run(run)


def test_wrong_arguments_write_nothing(ranks, tmp_path):
    def run():
        rank, folder = dist.get_rank(), tmp_path / "inner"
        with started(config_for(2)) as engine:
            for arguments, message in [
                ({"tag": "../up"}, "does not name a folder inside"),
                ({"tag": tmp_path / "absolute"}, "does not name a folder inside"),
                ({"tag": "."}, "does not name a folder inside"),
                ({"tag": "latest"}, "name of a file"),
                ({"keep_last": 0}, "keep_last is 0"),
                ({"client_state": [1]}, "Pass a dict"),
                ({"client_state": {"f": rank and (lambda: 0)}}, "rank 1: client_state cannot be"),
            ]:
                with pytest.raises(CheckpointError, match=message):
                    engine.save_checkpoint(folder, **arguments)
            with pytest.raises(RankMismatchError, match="tag='0' on rank 0, but '1' on rank 1"):
                engine.save_checkpoint(folder, tag=rank)
        with pytest.raises(UsageError, match="destroyed"):
            engine.save_checkpoint(folder)

    ranks(2).run(run)
    assert files_in(tmp_path) == []


def test_a_dtype_that_cannot_be_stored(ranks, tmp_path):
    def run():
        with started(config_for(1), make_model=with_exponents) as engine:
            with pytest.raises(CheckpointError, match=r"exponents is torch\.float8_e8m0fnu"):
                engine.save_checkpoint(tmp_path)
            engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)

    def with_exponents():
        model = torch.nn.Linear(8, 8)
        model.exponents = torch.nn.Parameter(torch.ones(2).to(torch.float8_e8m0fnu), False)
        return model

    ranks(1).run(run)


def test_ranks_that_name_one_folder_but_do_not_share_it(ranks, tmp_path):
    def run():
        own = tmp_path / str(dist.get_rank())
        own.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(own)
            patch.setattr(Path, "resolve", lambda path: path)  # As if it were a mount point.
            with pytest.raises(CheckpointError, match="use_node_local_storage"):
                save_trained("/proc/self/cwd", steps=0)

    ranks(2).run(run)
    assert not list(tmp_path.rglob("manifest.json"))


def test_what_is_not_a_folder(ranks, tmp_path, monkeypatch, capsys):
    def run():
        with started(config_for(2)) as engine, pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path / "here")
            for call in (engine.save_checkpoint, engine.save_16bit_model, engine.load_checkpoint):
                for url in ("s3://bucket/run", Path("gs://bucket/run")):
                    with pytest.raises(CheckpointError, match=r"is a URL.*Mount the bucket"):
                        call(url)
                with pytest.raises(CheckpointError, match="None is not a folder's path"):
                    call(None)
            for call in (engine.save_checkpoint, engine.save_16bit_model):
                with pytest.raises(CheckpointError, match="'' names no folder"):
                    call("")
            engine.save_checkpoint("../run:1")
            with pytest.raises(CheckpointError, match=r"manifest\.json is a file"):
                engine.load_checkpoint(engine.load_checkpoint("../run:1")[0])

    (tmp_path / "here").mkdir()
    ranks(2).run(run)
    monkeypatch.chdir(tmp_path / "here")
    for command in ("export", "convert"):
        for folders, message in [
            (["../run:1", "s3://bucket/model"], "is a URL"),
            (["s3://bucket/run", "out"], "is a URL"),
            (["../run:1", ""], "names no folder"),
        ]:
            assert main([command, *folders]) == 2
            assert message in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.parametrize("call", ["save_checkpoint", "load_checkpoint", "save_16bit_model"])
def test_a_call_on_rank_0_alone_names_both_sides(ranks, tmp_path, call):
    def run():
        refusal = pytest.raises(RankMismatchError, match=f"rank 0 in {call}; rank 1 in step")
        with started(config_for(2)) as engine, refusal:
            getattr(engine, call)(tmp_path) if dist.get_rank() == 0 else train(engine, 1)

    ranks(2).run(run)
