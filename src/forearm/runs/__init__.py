"""The run directory, the stage cache, journals and the stored form of records."""
