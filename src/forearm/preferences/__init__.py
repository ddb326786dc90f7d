"""Preference data: the prompt mixture, augmentation, pair building and hard-example mining."""
