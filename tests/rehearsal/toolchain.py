"""What a rehearsal runs on: PyTorch's CUDA build, and the mock built against it. Each is made once, outside .venv."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
OLDEST_TORCH = "2.11.0"
NEEDED_BYTES = 10**10
"""PyTorch takes 5 GB, and as much again while pip unpacks it."""

# What Triton, Inductor and the allocator look up while they run, so that no library lists it.
_LOOKED_UP = """
    cuInit cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuFuncSetAttribute cuFuncSetCacheConfig cuModuleUnload
    cuOccupancyMaxActiveClusters cuPointerGetAttributes cuTensorMapEncodeTiled cuTensorMapEncodeIm2col
    nvmlInit_v2 nvmlSystemGetCudaDriverVersion_v2 nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetHandleByPciBusId_v2
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2
"""


def home():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("REHEARSAL_HOME") or cache / "narrowcast-rehearsal").absolute()


def what_is_missing(torch):
    """Why this machine cannot rehearse; None if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    if absent := [tool for tool in ("g++", "gcc", "nm") if not shutil.which(tool)]:
        return f"it needs {' and '.join(absent)}. Install build-essential, or its like"
    nearest = next(folder for folder in (home(), *home().parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    if free < NEEDED_BYTES and _installed(torch) is None:
        return (
            f"it needs {NEEDED_BYTES / 1e9:.0f} GB of free disk in {home()}, and there are {free / 1e9:.1f}. "
            "Free some, or set REHEARSAL_HOME to a folder on another disk"
        )
    return None


def site(torch):
    """The folder that holds this version of PyTorch, with its Triton and NVIDIA's libraries."""
    if found := _installed(torch):
        return found
    folder = home() / f"site-{torch}-{sys.implementation.cache_tag}"
    with _made_once(folder) as draft:
        if draft:
            print(f"Installing PyTorch {torch} for CUDA into {folder}, which takes a few minutes.", file=sys.stderr)
            install = ["install", "--quiet", "--no-cache-dir", "--target", draft, f"torch=={torch}"]
            # Its draft is on the disk that was checked, which the usual temporary folder may not be.
            subprocess.run([sys.executable, "-m", "pip", *install], check=True, env=os.environ | {"TMPDIR": home()})
            if not (draft / "torch/lib/libtorch_cuda.so").exists():
                sys.exit(f"pip gave a build of PyTorch {torch} that has no CUDA. Choose another version.")
    return folder


def mock(site):
    """The folder that holds the mock under the names of NVIDIA's libraries. Its name changes with its sources."""
    sources = sorted((HERE / "native").iterdir())
    recipe = b"".join(path.read_bytes() for path in (*sources, Path(__file__)))
    folder = home() / f"mock-{hashlib.sha256(recipe + bytes(site)).hexdigest()[:12]}"
    with _made_once(folder) as draft:
        if draft:
            stubs = draft / "stubs.o"
            subprocess.run(["gcc", "-fPIC", "-c", "-x", "c", "-", "-o", stubs], input=_stubs(site).encode(), check=True)
            # The runtime's package lacks the headers under crt/, which Triton has.
            runtime = next(site.glob("nvidia/*/include/driver_types.h")).parent
            headers = ["-isystem", runtime, "-isystem", site / "triton/backends/nvidia/include"]
            options = ["-std=c++17", "-O1", "-Wall", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1"]
            code = [path for path in sources if path.suffix == ".cpp"]
            subprocess.run(["g++", *options, *headers, *code, stubs, "-ldl", "-o", draft / "libcuda.so.1"], check=True)
            for alias in ("libcuda.so", "libnvidia-ml.so.1"):
                (draft / alias).symlink_to("libcuda.so.1")
    return folder


def _installed(torch):
    extension = f"torch/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    folders = (record.parent for record in home().glob(f"site*/torch-{torch}[.+]*dist-info"))
    return next((folder for folder in folders if (folder / extension).exists()), None)


def _stubs(site):
    """C for every function that PyTorch imports from CUDA. Each does nothing, and gives way to one in native/."""
    libraries = sorted(site.glob("torch/lib/lib*cuda*.so"))
    imported = subprocess.run(["nm", "-D", "--undefined-only", *libraries], check=True, capture_output=True, text=True)
    names = {*re.findall(r"\b(?:__cuda|cuda|cublas|cuFile)[A-Z]\w*", imported.stdout), *_LOOKED_UP.split()}
    return "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(names))


@contextmanager
def _made_once(folder):
    """Yields a draft that becomes `folder` once it is whole; or None, if this or another process has made it."""
    if folder.exists():
        yield None
        return
    home().mkdir(parents=True, exist_ok=True)
    with (home() / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            yield None
            return
        with tempfile.TemporaryDirectory(dir=home(), prefix=".draft-") as parent:
            draft = Path(parent, folder.name)
            draft.mkdir()
            yield draft
            draft.rename(folder)
