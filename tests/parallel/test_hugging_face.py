"""Sequence and tensor parallelism, and tiling, on four ranks against one process."""

import functools
import runpy
import weakref
from pathlib import Path
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import zerocore
from tests.parallel import llamas
from tests.parallel.llamas import assert_close, batch_of, check_parity, job, make, on_device
from tests.parity import config_for, engine_for, seed
from zerocore.checkpoint.export import export
from zerocore.errors import ConfigError, RankMismatchError, UnsupportedError, UsageError
from zerocore.parallel.sequence.masks import WholeSequences

pytestmark = pytest.mark.frameworks

ONE_KEY_HEAD, TIED = {"num_key_value_heads": 1}, {"tie_word_embeddings": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
CHECKPOINTED = {"activation_checkpointing": {"enabled": True}}
GLOO = {"same_host_transport": False}
# Only the second half of a sequence is beyond the original length.
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "original_max_position_embeddings": 8,
        "short_factor": [1.0, 1.0],
        "long_factor": [4.0, 8.0],
        "factor": 4.0,
    },
    "max_position_embeddings": 32,
}
WINDOW_IN_MASK = {"family": "Phimoe", "sliding_window": 5, "num_local_experts": 2,
                  "router_jitter_noise": 0.0}  # fmt: skip

CASES = {
    "sequence alone": (1, 4, 1, {}),
    "sequence, stage 0": (0, 2, 1, ONE_KEY_HEAD),
    "sequence, offload": (3, 2, 1, {}, {"zero": OFFLOAD, **CHECKPOINTED, **GLOO}),
    "sequence, LoRA": (3, 4, 1, {"lora": True}, CHECKPOINTED),
    "sequence, window": (2, 2, 1, {"family": "Mistral", "sliding_window": 5}),
    "sequence, window only in the mask": (1, 2, 1, WINDOW_IN_MASK),
    "sequence, rotation by length": (1, 2, 1, LONG_ROPE),
    "tensor, norms outside the plan": (1, 1, 2, {"family": "Phi", "qk_layernorm": True}),
    "tensor alone": (1, 1, 4, {"attention_bias": True, "mlp_bias": True}),
    "tensor, stage 0": (0, 1, 2, {"family": "Qwen3", **TIED}),
    "tensor, stage 3": (3, 1, 2, ONE_KEY_HEAD | TIED, {**CHECKPOINTED, **GLOO}),
    "tensor, fused layers": (3, 1, 2, {"family": "Phi3", "eos_token_id": 1}),
    "tensor, LoRA": (2, 1, 2, {"lora": True, **ONE_KEY_HEAD}),
    "both, stage 1": (1, 2, 2, ONE_KEY_HEAD),
    "both, tiled": (3, 2, 2, TIED, {"sequence_tile_size": 5, "zero": OFFLOAD}),
    "tensor, replicas": (3, 1, 2, {}, {"zero": {"mics_shard_size": 1}}),
    "sequence, replicas": (3, 2, 1, {}, {"zero": {"mics_shard_size": 2}}),
    "tiled": (3, 1, 1, TIED, {"sequence_tile_size": 7, **CHECKPOINTED, **GLOO}),
    "tiled, soft cap": (0, 1, 1, {"family": "Gemma2", "final_logit_softcapping": 1.5,
                                  "attn_logit_softcapping": None}, {"sequence_tile_size": 7}),
    "tiled, LoRA": (3, 1, 1, {"lora": True}, {"sequence_tile_size": 7}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_loss_norm_and_weights_equal_one_process(ranks, case):
    *arguments, options = (*CASES[case], {})[:5]
    ranks(4).run(check_parity, *arguments, **options)


def test_the_norm_on_the_disk_counts_split_and_whole_parameters(ranks, tmp_path):
    disk = {key: {"device": "nvme", "nvme_path": str(tmp_path)} for key in OFFLOAD}
    ranks(4).run(check_parity, 3, 1, 2, zero=disk)


def test_a_checkpoint_loads_on_any_shape_and_exports_whole(ranks, tmp_path):
    shapes = [(3, 1, 2), (1, 1, 4), (3, 1, 4), (3, 2, 2), (1, 2, 1), (2, 1, 2)]

    def check():
        def model():
            made = make(attention_bias=True, **TIED)
            made.model.layers[0].mlp.down_proj.requires_grad_(False)
            return made

        history, weights = llamas.train_alone(model(), [4 // s // t for _, s, t in shapes])
        for step, shape in enumerate(shapes):
            # All but the first begin with other weights.
            with job(model, *shape, init=step == 3, zero=llamas.GATHERS) as engine:
                if step:
                    engine.load_checkpoint(tmp_path / "saved")
                assert_close(llamas.train_step(engine, step), history[step])
                engine.save_checkpoint(tmp_path / "saved")
                engine.save_16bit_model(tmp_path / "direct")
        return weights

    weights = ranks(4).run(check)[0]
    export(tmp_path / "saved", tmp_path / "model")
    assert_close(load_file(tmp_path / "model/model.safetensors"), weights)
    (direct,) = (tmp_path / "direct").iterdir()
    assert_close(
        torch.load(direct), weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
    )


def test_the_script_sees_whole_logits_norms_and_weights(ranks):
    def check():
        reference, batch = make(), on_device(batch_of(0, 0))
        (expected := reference(**batch)).loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()])
        for stage in (0, 2):

            def differently():
                model = make()
                model.model.norm.weight.data += dist.get_rank()
                model.lm_head.weight.data += dist.get_rank()
                return model

            with job(differently, stage, tensor=2) as engine:
                assert_close((output := engine(**batch)).logits, expected.logits)
                engine.backward(output.loss)
                assert_close(torch.nn.utils.clip_grad_norm_(engine.parameters(), 0.1), norm)
                engine.step()
                assert engine.get_global_grad_norm().item() == pytest.approx(0.1, rel=1e-4)
                engine.module.load_state_dict(reference.state_dict())
                head = engine.module.state_dict()["lm_head.weight"].full_tensor()
                assert torch.equal(head, reference.lm_head.weight)
                last = dict(engine.stream_weights(to_rank=3))
                assert len(last) == len(reference.state_dict()) * (dist.get_rank() == 3)

    ranks(4).run(check)


def test_a_forward_that_reads_the_head_gets_all_of_it(ranks):
    def check():
        def fused(**options):
            def forward(self, input_ids, labels):  # As in TRL's trainers.
                logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.T
                return SimpleNamespace(loss=self.loss_function(logits, labels, logits.shape[-1]))

            model = make(**options)
            model.forward = MethodType(forward, model)
            return model

        for options in ({}, TIED):
            history, weights = llamas.train_alone(fused(**options), [2])
            with job(functools.partial(fused, **options), 3, tensor=2) as engine:
                assert_close([llamas.train_step(engine, 0)], history)
                assert_close(llamas.weights_of(engine), weights)

    ranks(4).run(check)


def test_dropout_is_alike_in_a_group_that_is_seeded_by_rank(ranks):
    def loss():
        with job(lambda: make("Phi", resid_pdrop=0.5), 1, tensor=2) as engine:
            seed(dist.get_rank())
            return engine(**on_device(batch_of(0, 0))).loss.item()

    first, second, third, fourth = ranks(4).run(loss)
    assert first == second != third == fourth


def test_flash_attention_is_told_the_documents_of_every_row(ranks):
    def check():
        positions = torch.tensor([[0, 1, 2, 0], [0, 1, 0, 1]]).chunk(4, 1)[dist.get_rank()]
        keywords = WholeSequences(positions, None, dist.group.WORLD).flash_keywords
        assert keywords["cu_seq_lens_k"].tolist() == [0, 3, 4, 6, 8]
        assert keywords["max_length_q"] == 3

    ranks(4).run(check)


def test_stage_3_keeps_no_split_weight_for_backward(ranks):
    def check():
        options = {"zero": {"stage3_max_reuse_distance": 0}, **GLOO}
        with job(make, 3, tensor=2, **options) as engine:
            weights = []

            def note(module, args):
                weights.append(weakref.ref(module.weight.to_local().untyped_storage()))

            engine.module.model.layers[0].mlp.up_proj.register_forward_pre_hook(note)
            loss = engine(**on_device(batch_of(0, 0))).loss
            assert [weight() for weight in weights] == [None]
            engine.backward(loss)

    ranks(4).run(check)


def test_each_exchange_is_one_collective(ranks):
    def check():
        from torch.distributed.tensor.debug import CommDebugMode

        batch = on_device(batch_of(0, 0))
        with job(make, 1, tensor=2) as engine:
            loss = engine(**batch).loss
            with CommDebugMode() as mode:
                engine.backward(loss)
        all_reduces = sum(n for op, n in mode.get_comm_counts().items() if "all_reduce" in str(op))
        with job(make, 1, sequence=2) as engine:
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
                llamas.train_step(engine, 0)
            other = make()
            assert_close(
                other(**batch).loss, llamas.train_alone(make(), [1])[0][0][0] * torch.ones(())
            )
        return all_reduces, spy.call_count

    assert ranks(4).run(check)[0] == (2 * 2 + 1, 2 * 4)


def test_deferred_logits_are_the_real_ones(ranks):
    def check():
        reference, batch = make(), on_device(batch_of(0, 0))
        expected = reference(**batch)
        (expected.loss + expected.logits.square().mean()).backward()
        with job(make, 3, sequence_tile_size=4) as engine:
            lengths = []
            head = engine.module.lm_head
            head.register_forward_hook(lambda m, args, out: lengths.append(args[0].shape[1]))
            output, unread = engine(**batch), engine(**batch)
            assert max(lengths) == 4
            assert output.logits.shape == expected.logits.shape
            engine.backward(output.loss + output.logits.square().mean())
            assert_close(output.logits.float(), expected.logits)
            assert_close(head.weight.grad.clone(), reference.lm_head.weight.grad)
            engine.step()
            with pytest.raises(UsageError, match="Use them before `step`"):
                unread.logits.argmax()
        assert "_loss_function" not in vars(engine.module)

    ranks(1).run(check)


def test_what_does_not_fit_is_named(ranks):
    def check():
        import transformers

        def start(model, stage=1, **sizes):
            return job(model, stage, **sizes).__enter__()

        six = functools.partial(make, num_attention_heads=6, hidden_size=24)
        with pytest.raises(UsageError, match=r"6 query heads with 2 .* size of 4"):
            start(six, sequence=4)
        mixing = make()
        mixing.model.layers[0].mixer = torch.nn.Conv1d(16, 16, 3)
        with pytest.raises(UnsupportedError, match="has recurrent or convolutional layers"):
            start(lambda: mixing, sequence=2)
        with pytest.raises(ConfigError, match=r"q_proj has 6 head\(s\), .* size of 4"):
            start(six, tensor=4)
        with pytest.raises(ConfigError, match=r"4 rank\(s\) .* tensor-parallel size of 3"):
            start(six, tensor=3)
        gpt = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=9)
        with pytest.raises(UnsupportedError, match="GPT2LMHeadModel has no transformers plan"):
            start(lambda: transformers.GPT2LMHeadModel(gpt), tensor=2)
        split = config_for(1, tensor_parallel={"autotp_size": 2})
        with pytest.raises(ConfigError, match="Adafactor needs all of"):
            engine_for(make(), split, torch.optim.Adafactor).__enter__()
        differ = pytest.raises(RankMismatchError, match="have different inputs")
        with engine_for(make(), split) as engine, differ:
            engine(**on_device(batch_of(0, dist.get_rank())))
        with job(make, 1, sequence=4) as engine, pytest.raises(UsageError, match="multiple of 4"):
            engine(torch.ones(1, 3 + dist.get_rank() % 2, dtype=torch.long))

    ranks(4).run(check)


def test_the_planner_counts_each_kind(tmp_path):
    make(
        vocab_size=32000, hidden_size=256, head_dim=64, intermediate_size=1024
    ).config.save_pretrained(tmp_path)

    def plan(memory=None, **keys):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}} | keys
        config["bf16"] = {"enabled": True}
        inputs = {"input_ids": 8192, "labels": 8192}
        options = {"ranks": 4, "device": "gpu", "device_memory": memory}
        return zerocore.memory.plan(Path(tmp_path), inputs, config, **options)

    whole = plan("1.5GiB")
    assert not whole.fits
    assert "sequence_tile_size" in whole.remedies[0].changes
    assert any("sp_size=4" in note for note in whole.notes)
    half = plan("1.5GiB", sequence_parallel_size=2)
    assert not half.fits
    assert half.device.activations == pytest.approx(whole.device.activations / 2, rel=0.05)
    split = plan(tensor_parallel={"autotp_size": 2})
    assert split.activations_after_forward < whole.activations_after_forward
    replicas = plan(zero_optimization={"stage": 3, "mics_shard_size": 2}).device
    assert replicas.optimizer == pytest.approx(2 * whole.device.optimizer, rel=0.01)


def test_the_example_learns(ranks):
    example = Path(__file__).parents[2] / "examples/long_context.py"

    def train():
        return runpy.run_path(str(example))["main"](["--tokens", "129", "--steps", "12"])

    losses = ranks(4).run(train)[0]
    assert len(losses) == 12 and losses[-1] < losses[0] / 2
