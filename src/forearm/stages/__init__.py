"""Synthesis, pair generation, training and evaluation as cached stages with typed inputs and outputs."""
