"""Model capabilities, the provider, the chat renderer, and the native and OpenAI-compatible backends."""
