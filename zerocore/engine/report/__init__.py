"""Reporting on a run: the start-up summary, the progress line, timings and monitors."""
