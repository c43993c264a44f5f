"""Activation checkpointing for models that call it themselves."""
