"""Deciding a step: one norm, one overflow policy, one loss scale."""
