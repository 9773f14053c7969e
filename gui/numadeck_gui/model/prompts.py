"""What the demo and the live view ask a model."""

PROMPTS = (
    "Tell a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain why the sky is blue.",
    "Describe a walk through a market at dawn.",
    "How does bread rise?",
    "Write a letter from a sailor to her brother.",
    "What should I know before I plant an orchard?",
    "Tell a fable about a fox and a heron.",
    "Why do we have seasons?",
)
