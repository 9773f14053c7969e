"""Whether the installed torch has kernels for a GPU. It calls one available even without."""

import re
from typing import Any


def missing_kernels(gpu: Any, torch: Any) -> str:
    """Why nothing would run on the GPU with these properties, or "" if something would."""
    targets = [target.partition(":")[0] for target in torch.cuda.get_arch_list()]
    built = f"torch {torch.__version__} has kernels for"
    if torch.version.hip:
        model = gpu.gcnArchName.partition(":")[0]
        if targets and not any(_runs_on_amd(target, model) for target in targets):
            return f"{built} {', '.join(targets)}, but the {gpu.name} is a {model}"
        return ""
    found = re.findall(r"(sm|compute)_(\d+)([a-z]?)", " ".join(targets))
    codes = sorted({int(code) for _, code, _ in found})
    # The driver compiles plain PTX for later generations, which torch's rule leaves out.
    portable = (int(code) for form, code, suffix in found if form == "compute" and not suffix)
    if not codes or any(code // 10 < gpu.major for code in portable):
        return ""
    # Private, but its exceptions for Jetsons vary with torch and CUDA, so a copy would go stale.
    runs_on = getattr(torch.cuda, "_code_compatible_with_device", _is_later_minor)
    if any(runs_on(10 * gpu.major + gpu.minor, code) for code in codes):
        return ""
    listed = ", ".join(f"{code // 10}.{code % 10}" for code in codes)
    return (
        f"{built} compute capability {listed}, "
        f"and none runs on the {gpu.name}, which has {gpu.major}.{gpu.minor}"
    )


def _is_later_minor(device: int, code: int) -> bool:
    return device // 10 == code // 10 and device >= code


def _runs_on_amd(target: str, model: str) -> bool:
    """Code is for one model, for a family (gfx10-3-generic is for gfx103x), or for all (SPIR-V)."""
    if target.endswith("-generic"):
        return model.startswith(target.removesuffix("-generic").replace("-", ""))
    return target in (model, "amdgcnspirv")
