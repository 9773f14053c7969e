"""Which of a model's files describe its text."""

from numadeck.checkpoints.files import ModelFiles
from numadeck.monitor import Monitor

# Each is enough by itself; the first that a model has is used.
_VOCABULARY_FILES = (
    ("tokenizer.json",),
    ("qwen.tiktoken",),
    ("tokenizer.model",),
    ("tiktoken.model",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
)
GLM_CODE = "tokenization_chatglm.py"  # Only searched as text, to tell ChatGLM2 from 3.
_OPTION_FILES = (
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def vocabulary_files(files: ModelFiles) -> tuple[str, ...]:
    """The files to build the tokenizer from, if the model has any."""
    return next((names for names in _VOCABULARY_FILES if all(map(files.has, names))), ())


def fetch_text_files(files: ModelFiles, monitor: Monitor) -> None:
    vocabulary = vocabulary_files(files)
    extra = () if "tokenizer.json" in vocabulary else ("added_tokens.json", GLM_CODE)
    files.fetch([*vocabulary, *_OPTION_FILES, *extra], monitor)
