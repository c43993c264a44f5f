"""A training loop written with accelerate."""

import copy

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch.utils.data import DataLoader
from transformers import default_data_collator

from tests.compat.clients import common


@common.script()
def train(folder, config, save_to=None, resume=None):
    """Two epochs of two full windows and a short one. Saving and resuming lie between them."""
    PartialState(cpu=common.ON_CPU)  # Without GPUs, accelerate would see only one process.
    plugin = config and DeepSpeedPlugin(hf_ds_config=copy.deepcopy(config), gradient_clipping=0.5)
    accelerator = Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    model = common.load(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    loader = DataLoader(common.token_rows(20, 0), batch_size=2, collate_fn=default_data_collator)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    common.check_wrapper(model, config)
    if resume:
        accelerator.load_state(resume)

    losses, norms = [], []
    for epoch in range(bool(resume), 2):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        if save_to and epoch == 0:
            accelerator.save_state(save_to)
    state = accelerator.get_state_dict(model)
    accelerator.free_memory()
    state = {name: value.cpu() for name, value in state.items()} if state else None
    return {"losses": losses, "norms": norms, "state": state}
