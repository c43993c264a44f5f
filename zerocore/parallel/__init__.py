"""Who takes part: the dimensions of the job, and where each parameter lies on them."""
