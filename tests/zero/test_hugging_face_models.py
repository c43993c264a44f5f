"""Real architectures, at toy sizes and with random weights, equal PyTorch."""

import pytest

from tests.parity import STAGES, adamw, batch, check_parity, config_for, sgd


def build(name):
    import transformers as hf

    hf.logging.set_verbosity_error()
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    if name == "gpt2":
        config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=8)
        return hf.GPT2LMHeadModel(config)
    if name == "t5":
        config = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
        config.decoder_start_token_id = 0
        return hf.T5ForConditionalGeneration(config)
    if name == "mixtral":
        config = hf.MixtralConfig(**sizes, num_local_experts=8, output_router_logits=True)
        return hf.MixtralForCausalLM(config)
    if name == "switch":  # Unlike Mixtral's, its experts are modules, which a rank may not call.
        config = hf.SwitchTransformersConfig(
            vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_heads=2, num_experts=6,
            num_layers=2, num_sparse_encoder_layers=1, num_decoder_layers=2,
            num_sparse_decoder_layers=1, decoder_start_token_id=0,
        )  # fmt: skip
        return hf.SwitchTransformersForConditionalGeneration(config)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    if name == "lora":
        import peft

        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    return model


def loss_of(model, rank, index):
    tokens = (batch(rank, index, 1, 4) * 100).long() % 50
    return model(input_ids=tokens, labels=tokens).loss


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama", "mixtral", "switch", "lora"])
def test_equals_pytorch(ranks, name, size):
    def check():
        for stage in STAGES:
            zero = {"reduce_bucket_size": 2000}
            config = config_for(stage, zero=zero, same_host_transport=size == 3)
            check_parity(lambda: build(name), config, loss_of, sgd if stage % 2 else adamw, 2)

    ranks(size).run(check)
