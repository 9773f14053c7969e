"""Reads the names of models and hardware. Whether they exist is for the engine's machine to say."""

import os
import re

from numadeck.settings.readers import Reader, Unreadable, word


class Address(Reader):
    wanted = "a hub id, a folder or a file"

    def read(self, value: object) -> str:
        if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value).strip()):
            raise Unreadable
        return text


class OptionalAddress(Reader):
    wanted = Address.wanted

    def read(self, value: object) -> str | None:
        return None if word(value) in ("off", "none", "false") else Address().read(value)


class OptionalPath(OptionalAddress):
    wanted = "the path of a file"


class DraftSource(OptionalAddress):
    wanted = "lookup, mtp, or the address of a smaller model or of draft heads"

    def read(self, value: object) -> str | None:
        return word(value) if word(value) in ("lookup", "mtp") else super().read(value)


class DeviceName(Reader):
    wanted = "auto, cpu, cuda, cuda:N, npu, npu:N, mps, or several GPUs as cuda:0,cuda:1"

    def read(self, value: object) -> str:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        names = [self._one(item) for item in items]
        kinds = {name.partition(":")[0] for name in names}
        is_list = all(":" in name for name in names) and len(set(names)) == len(names)
        if len(names) != 1 and not (is_list and len(kinds) == 1):
            raise Unreadable
        return ",".join(names)

    def _one(self, value: object) -> str:
        text = "".join(word(value).split())
        if (match := re.fullmatch(r"cpu|mps|(cuda|npu)(?::([0-9]{1,4}))?", text)) is None:
            raise Unreadable
        return f"{match[1]}:{int(match[2])}" if match[2] else match[0]


class IsaName(Reader):
    wanted = "one that `numadeck devices` lists"

    def read(self, value: object) -> str:
        return word(value)
