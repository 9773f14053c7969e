"""Writes a loaded model as one GGUF file."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np
from msgspec.structs import replace

from numadeck.arrays import Bytes
from numadeck.backends.native.backend import NativeBackend
from numadeck.checkpoints.gguf.header import Strings
from numadeck.errors import UnsupportedModelError
from numadeck.export.description import Description, describe
from numadeck.export.destination import resolve_destination, whole_file
from numadeck.export.tensors import Tensor, plan_tensors, tensor_bytes, widening_notices
from numadeck.export.vocabulary import describe_text
from numadeck.formats import FORMATS
from numadeck.loading.inspection import Inspection, inspect_settings, preview_load
from numadeck.monitor import Monitor
from numadeck.protocol.export_report import ExportReport, export_obstacle
from numadeck.protocol.preview import Preview
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings

_STAGE = "Exporting"
_SYNC_BYTES = 16 << 20  # Keeps any one wait for the disk short enough for a cancel.
_Type = gguf.GGUFValueType
_VALUE_TYPES = {bool: _Type.BOOL, int: _Type.UINT32, float: _Type.FLOAT32, str: _Type.STRING}


def load_and_export(
    settings: Settings, path: str, overwrite: bool, monitor: Monitor
) -> ExportReport:
    """Whatever can be refused from the headers is refused before anything is downloaded."""
    resolve_destination(path, overwrite, settings.model)
    settings = replace(
        settings,
        device="cpu" if settings.device == "auto" else settings.device,
        context=settings.context or 2,  # Nothing runs, so a KV cache should not decide the fit.
        cache_tokens=None,
        draft=None,
    )
    inspection = inspect_settings(settings, monitor)
    _describe(inspection, preview_load(inspection, settings))
    with closing(load_runner(settings, monitor)) as runner:
        return export_model(runner, path, overwrite, monitor)


def export_model(runner: Runner, path: str, overwrite: bool, monitor: Monitor) -> ExportReport:
    """The model stays usable meanwhile, but must not be closed."""
    inspection, preview = runner.inspection, runner.preview
    description = _describe(inspection, preview)
    target = resolve_destination(path, overwrite, preview.settings.model)
    monitor.progress(_STAGE, 0, 0)
    backend, notices = runner.backend, description.notices
    assert isinstance(backend, NativeBackend)
    tensors = plan_tensors(inspection, backend.plan, description.architecture)
    notices += widening_notices(tensors)
    rows = preview.summary.vocabulary
    description.metadata |= describe_text(inspection.checkpoint, runner.text, rows, notices.append)
    monitor.check()
    for notice in notices:
        monitor.warn(notice)

    contents = [tensor_bytes(tensor, inspection, backend) for tensor in tensors]
    types = Counter(tensor.type.encoding for tensor in tensors)
    if description.rope_factors:
        contents.append(iter([np.array(description.rope_factors, "<f4").view(np.uint8)]))
        types["fp32"] += 1
    total = sum(tensor.size_bytes for tensor in tensors)
    with whole_file(target, total) as draft:
        _write_header(draft, description, tensors)
        size = _append_data(draft, contents, total, monitor)
    return ExportReport(str(target), size, types.total(), dict(types.most_common()), tuple(notices))


def _describe(inspection: Inspection, preview: Preview) -> Description:
    if obstacle := export_obstacle(preview):
        raise UnsupportedModelError(obstacle)
    return describe(inspection, preview)


class _Writer(gguf.GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: _Type, add_vtype: bool, sub_type: _Type | None = None
    ) -> bytes:
        """GGUF allows an empty array, as of a vocabulary's merges; the package does not."""
        if vtype == _Type.ARRAY and not val:
            return np.array([vtype, _Type.STRING, 0, 0], "<u4").tobytes()
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def _write_header(path: Path, description: Description, tensors: list[Tensor]) -> None:
    with closing(_Writer(path, description.architecture)) as writer:
        writer.add_type("model")
        writer.add_file_type(_file_type(tensors))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_metadata(writer, description.metadata)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType(tensor.type.code)
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype("f4"), tensor.size_bytes, kind
            )
        if factors := description.rope_factors:
            count = len(factors)
            writer.add_tensor_info("rope_freqs.weight", (count,), np.dtype("f4"), 4 * count)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _file_type(tensors: list[Tensor]) -> int:
    """Only a label: the format of most of the layers' parameters."""
    shares: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.weight.layer is not None:
            shares[tensor.type.encoding] += tensor.weight.parameters
    [(encoding, _)] = shares.most_common(1)
    file_type = FORMATS[encoding].gguf_file_type
    assert file_type is not None, "only formats that GGUF has are written"
    return gguf.LlamaFileType(file_type)


def _add_metadata(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        key = writer.arch + key if key.startswith(".") else key
        if isinstance(value, np.ndarray):
            element = gguf.GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(key, value.tolist(), _Type.ARRAY, element)
        elif isinstance(value, Strings | list):
            writer.add_key_value(key, list(value), _Type.ARRAY)
        elif value is not None:
            is_signed = type(value) is int and (value < 0 or key.startswith("general.sampling."))
            writer.add_key_value(
                key, value, _Type.INT32 if is_signed else _VALUE_TYPES[type(value)]
            )


def _append_data(
    path: Path, contents: Iterable[Iterator[Bytes]], total: int, monitor: Monitor
) -> int:
    """Returns the file's size. The package's own writer would want each tensor whole."""
    done = synced = 0
    with path.open("ab") as file:

        def align() -> None:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

        for chunks in contents:
            align()
            for chunk in chunks:
                monitor.check()
                done += file.write(np.ascontiguousarray(chunk).data)
                monitor.progress(_STAGE, min(done, total), total)
                if done - synced >= _SYNC_BYTES:
                    _write_out(file)
                    synced = done
        align()
        _write_out(file)
        monitor.check()
        return file.tell()


def _write_out(file: IO[bytes]) -> None:
    """Also drops the cached pages, all of which a cancel would otherwise wait to see freed."""
    file.flush()
    os.fsync(file.fileno())
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
