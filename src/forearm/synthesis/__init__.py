"""Stages I and II of IMAGINE: train a generator to conceal requests, and synthesize prompts with it."""
