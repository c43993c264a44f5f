"""Prints how many ranks the demo should start: two, unless there is exactly one GPU."""

import zerocore

accelerator = zerocore.get_accelerator()
print(2 if accelerator.name == "cpu" else min(2, accelerator.device_count()))
