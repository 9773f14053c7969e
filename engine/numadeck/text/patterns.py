"""The expressions that cut text into pieces before byte-pair encoding."""

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
WORDS = rf"{CONTRACTION}|{LEAD}\p{{L}}+"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
BLANKS = r"\s+(?!\S)|\s+"
SPACES = rf"\s*[\r\n]+|{BLANKS}"
DIGIT, DIGITS, THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SIGNS}|{BLANKS}"
QWEN = rf"{WORDS}|{DIGIT}|{SIGNS}[\r\n]*|{SPACES}"
LLAMA3 = rf"{WORDS}|{THREE_DIGITS}|{SIGNS}[\r\n]*|{SPACES}"  # Also GLM-4's.

# Han apart, and other words end where a capital follows a small letter.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
KIMI = (
    rf"\p{{Han}}+|{LEAD}{_UPPER}*{_LOWER}+{CONTRACTION}?|{LEAD}{_UPPER}+{_LOWER}*{CONTRACTION}?"
    rf"|{THREE_DIGITS}|{SIGNS}[\r\n]*|{SPACES}"
)
