"""Forward passes, scoring and generation on a loaded transformers model, with prefix sharing."""
