"""Finding and reading weights, configs, tokenizers and chat templates."""
