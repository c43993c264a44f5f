"""A script that uses sentence-transformers."""

import datasets
import sentence_transformers as st
import torch.distributed as dist
from sentence_transformers.sentence_transformer import losses

from tests.compat.clients import common
from tests.compat.recipes import phrases


@common.script()
def train(folder, config, output, loss, resume=None):
    """Train with checkpoints, and save the model in `output`."""
    kind = st.SentenceTransformerTrainingArguments
    args = common.arguments(config, kind, output_dir=output, save_strategy="steps", save_steps=2)
    model = st.SentenceTransformer(str(folder), device=str(args.device))
    pairs = datasets.Dataset.from_dict({"anchor": phrases(0), "positive": phrases(1)})
    options = {"mini_batch_size": 1} if loss.startswith("Cached") else {}
    trainer = st.SentenceTransformerTrainer(
        model, args, train_dataset=pairs, loss=getattr(losses, loss)(model, **options)
    )
    trainer.train(resume_from_checkpoint=resume)
    common.check_wrapper(trainer.model_wrapped, config)
    trainer.save_model(output / "model")
    dist.barrier()
    return common.logged(trainer, "loss", "grad_norm") | {"weights": common.weights_of(model)}


@common.script()
def encode(folder):
    return st.SentenceTransformer(str(folder)).encode(phrases(2), convert_to_tensor=True).cpu()
