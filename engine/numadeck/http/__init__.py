"""The HTTP server, which speaks OpenAI's, Anthropic's and Ollama's APIs."""
