"""Optimizers that update this rank's fragments of the parameters, and learning-rate schedules."""
