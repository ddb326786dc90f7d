"""Attacks, helpfulness, MMLU, metrics and the release gate."""
