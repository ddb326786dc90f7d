"""Configuration, record types, errors and hashing. No module in this package imports torch."""
