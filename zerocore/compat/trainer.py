"""Letting Hugging Face's Trainer train again, or train after it has evaluated.

Each `train()` begins by destroying the engine, and then goes on with that same engine unless the
Trainer holds the bare model. So the engine gives the model back, and its state to its successor.
"""

import sys
import traceback
import weakref
from typing import Any

from zerocore.engine.engine import Engine


def survive_trainer(engine: Engine) -> None:
    """Have `engine.destroy` do so when a Trainer is about to reuse the engine."""
    reference = weakref.ref(engine)

    def destroy() -> None:
        if (engine := reference()) is None:
            return
        if (trainer := _restarting_trainer(engine)) is None:
            type(engine).destroy(engine)
        else:
            trainer.model_wrapped = trainer.model
            engine.train_state.model.passes_state_on = True

    vars(engine)["destroy"] = destroy


def _restarting_trainer(engine: Engine) -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_inner_training_loop":
            trainer = frame.f_locals.get("self")
            return trainer if getattr(trainer, "model_wrapped", None) is engine else None
    return None
