"""Policies, file readers, public datasets, deduplication and the contamination check."""
