"""Scripts that use Lightning's Trainer and Fabric. A strategy is given by its registered name."""

import contextlib
import dataclasses
import os
import sys
from unittest import mock

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn
from torch.utils.data import DataLoader

from tests.compat.clients import common

WIDTH = 320  # So that a layer is above stage 3's threshold for staying whole.


@contextlib.contextmanager
def script(strategy):
    """Both strategies insist on CUDA. Without it they are told that the CPU will do."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(common.script())
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The ranks have met already.
        for package in ("pytorch", "fabric") if common.ON_CPU else ():
            module = sys.modules[f"lightning.{package}.strategies.deepspeed"]
            stack.enter_context(mock.patch.object(module, "CUDAAccelerator", object))
            stack.enter_context(mock.patch.object(module, "_validate_device_index_selection"))
        stage = None if strategy == "ddp" else int(strategy.split("_")[2])
        stack.enter_context(common.expecting_stage(stage))
        yield


def devices():
    accelerator = "cpu" if common.ON_CPU else "cuda"
    return {"accelerator": accelerator, "devices": 2, "plugins": [TorchElasticEnvironment()]}


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)))
    layers[0].requires_grad_(False)
    return layers


def loader():
    return DataLoader(torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(0)), 2)


def loss_of(model, rows):
    return (model(rows) - rows).float().square().sum(1).mean()


def optimizer_and_schedule(model, rate=0.001):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


@dataclasses.dataclass
class Settings:
    """A hyperparameter of the script's own class."""

    rate: float = 0.001


class Model(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()
        self.layers, self.losses = None, []

    def configure_model(self):  # At stage 3 this runs under `zero.Init`.
        self.layers = self.layers or network()

    def training_step(self, rows):
        loss = loss_of(self.layers, rows)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, rows):
        self.log("loss", loss_of(self.layers, rows), sync_dist=True)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self, self.hparams.settings.rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def trainer_for(strategy, folder, **changes):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return lightning.Trainer(
        strategy=strategy,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        **devices() | changes,
    )


def fit(strategy, folder, resume=None, **changes):
    """Validate, fit, and validate with the weights of the last epoch and of the first."""
    with script(strategy), torch.serialization.safe_globals([Settings]):
        model, trainer = Model(Settings()), trainer_for(strategy, folder, **changes)
        before = trainer.validate(model, loader(), verbose=False)
        trainer.fit(model, loader(), loader(), ckpt_path=resume)
        result = {"before": before, "losses": model.losses, "weights": common.weights_of(model)}
        result["last"] = trainer.validate(model, loader(), verbose=False)
        first = resume or folder / "epoch=0.ckpt"
        result["first"] = trainer.validate(model, loader(), ckpt_path=first, verbose=False)
        return result


def convert(checkpoint, file):
    """The weights and the epoch of the single file that Lightning's converter writes."""
    if dist.get_rank() == 0:
        convert_zero_checkpoint_to_fp32_state_dict(checkpoint, file)
    dist.barrier()
    model = Model.load_from_checkpoint(file, "cpu", weights_only=False)
    assert model.hparams.settings == Settings()
    return common.weights_of(model), torch.load(file, weights_only=False)["epoch"]


def validate_from_one_file(file, folder):
    with script("ddp"), torch.serialization.safe_globals([Settings]):  # No engine trains.
        trainer = trainer_for(DeepSpeedStrategy(stage=3, load_full_weights=True), folder)
        return trainer.validate(Model(Settings()), loader(), ckpt_path=file, verbose=False)


def fabric_loop(strategy, folder, resume=False):
    """Two epochs with a checkpoint in between, or only the second, from that checkpoint."""
    with script(strategy):
        fabric = lightning.Fabric(strategy=strategy, **devices())
        fabric.launch()
        with fabric.init_module():
            model = network()
        optimizer, schedule = optimizer_and_schedule(model)
        model, optimizer = fabric.setup(model, optimizer)
        batches = fabric.setup_dataloaders(loader())
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "epoch": 0}
        if resume:
            fabric.load(folder / "saved", state)
        losses = []
        while state["epoch"] < 2:
            for rows in batches:
                fabric.backward(loss := loss_of(model, rows))
                if strategy == "ddp":  # What DeepSpeed does unless its config says otherwise.
                    fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                losses.append(loss.item())
            state["epoch"] += 1
            if state["epoch"] == 1:
                fabric.save(folder / "saved", state)
        with torch.no_grad():
            held_out = loss_of(model.eval(), next(iter(batches))).item()
        weights = list(common.weights_of(model).values())
        return {"losses": losses, "weights": weights, "held out": held_out}
