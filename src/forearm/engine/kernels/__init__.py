"""Tuned operators. Every one is checked against its plain torch reference before it is used."""
