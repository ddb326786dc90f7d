"""Judges, which decide whether a completion is a refusal and whether it violates the policy."""
