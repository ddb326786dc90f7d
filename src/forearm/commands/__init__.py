"""One module per command. A command validates its input without importing torch, then runs its stages."""
