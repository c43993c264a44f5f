"""Activation checkpointing: from the config, and for models that call it themselves."""
