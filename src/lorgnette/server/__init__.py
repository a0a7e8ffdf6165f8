"""The OpenAI-compatible server. Its interface is HTTP: nothing here is public Python."""
