"""Planning, measuring and saving memory."""
