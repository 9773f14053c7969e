"""Prints a PDF's text as JSON, or why it has none.

It is a script: pypdf is pure Python, and on a thread it would starve the window for seconds.
"""

import json
import logging
import sys

from pypdf import PasswordType, PdfReader


def _answer(path: str, most_characters: int) -> dict[str, object]:
    try:
        reader = PdfReader(path)
        if reader.is_encrypted and reader.decrypt("") == PasswordType.NOT_DECRYPTED:
            return {"problem": "it needs a password"}
        pages, length = [], 0
        for page in reader.pages:
            pages.append(page.extract_text().encode(errors="replace").decode())
            if (length := length + len(pages[-1])) > most_characters:
                return {"problem": f"it has more than {most_characters:,} characters"}
    except Exception as error:  # A damaged file can fail in any way that Python can.
        return {"problem": f"it is damaged ({str(error)[:200] or type(error).__name__})"}
    return {"pages": pages}


if __name__ == "__main__":
    logging.disable()
    print(json.dumps(_answer(sys.argv[1], int(sys.argv[2]))))
