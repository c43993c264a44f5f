"""Optimizers that update this rank's pieces of the parameters, and learning-rate schedules."""
