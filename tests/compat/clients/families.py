"""Model families and adapters that each touch their weights in an unusual way."""

import peft
import torch
import torch.distributed as dist
import transformers as hf

from tests.compat.clients import common

LAYERS = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
DENSE = LAYERS | {"num_attention_heads": 2, "intermediate_size": 32}
EXPERTS = DENSE | {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 1}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
SPEECH = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "mask_time_prob": 0.0}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
IMAGES = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}

FAMILIES = {
    "bert": (hf.BertForMaskedLM, DENSE),  # A tied head with a bias.
    "llama": (hf.LlamaForCausalLM, DENSE),
    "mamba": (hf.MambaForCausalLM, LAYERS),  # Uses its children's weights without calling them.
    "mixtral": (hf.MixtralForCausalLM, EXPERTS),  # Experts are merged as they load.
    "resnet": (hf.ResNetForImageClassification, IMAGES),  # Reads a weight's shape as it loads.
    "t5": (hf.T5ForConditionalGeneration, T5 | {"decoder_start_token_id": 0}),
    "wav2vec2": (hf.Wav2Vec2ForCTC, DENSE | SPEECH),  # Weight normalization.
}
ADAPTERS = {
    "dora": (peft.LoraConfig, {"use_dora": True, "modules_to_save": ["lm_head"]}),
    "adalora": (peft.AdaLoraConfig, {"init_r": 4, "target_r": 2, "total_step": 4}),
    "prompt": (peft.PromptTuningConfig, {"num_virtual_tokens": 2}),
}


def save(family, folder):
    kind, sizes = FAMILIES[family]
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        model = kind(kind.config_class(**sizes))
        if family == "t5":  # As in FLAN-T5: a head of its own, which loading must not tie.
            model.lm_head.weight = torch.nn.Parameter(torch.randn(32, 16))
        model.save_pretrained(folder)


@common.script()
def train(family, folder, config, adapter=None):
    args = common.arguments(config, max_steps=2, ddp_find_unused_parameters=True)
    model = FAMILIES[family][0].from_pretrained(folder)
    torch.manual_seed(0)
    if adapter:
        kind, settings = ADAPTERS[adapter]
        model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **settings))
    rows = common.token_rows(16, seed=0)
    if family == "wav2vec2":
        sounds = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
        rows = [{"input_values": sound, "labels": [3, 4]} for sound in sounds]
    if family == "resnet":
        images = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        rows = [{"pixel_values": image, "labels": i % 2} for i, image in enumerate(images)]
    trainer = hf.Trainer(model, args, train_dataset=rows)
    trainer.train()
    common.check_wrapper(trainer.model_wrapped, config)
    return common.logged(trainer, "loss", "grad_norm") | {"weights": common.weights_of(model)}
