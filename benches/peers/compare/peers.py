"""The peers, and how each is installed and started."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PEERS_FOLDER = Path(__file__).resolve().parent.parent
ROOT = PEERS_FOLDER.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
MANY_CALLS = 100_000


@dataclass(frozen=True)
class Peer:
    name: str
    kind: str
    module: str = ""
    """Its module in `workers`. A peer without one is the Rust crate of its name."""
    packages: tuple[str, ...] = ()
    most_calls: int = 150
    """In one run. Most peers compile a graph with a node for each."""

    def command(self, device: str, threads: int) -> list[str]:
        if not self.module:
            return [str(TARGET / "release" / "examples" / f"peer-{self.name}")]
        arguments = (self.module, self.name, device, str(threads))
        return [sys.executable, "-m", "compare.workers.serve", *arguments]

    def set_up(self) -> None:
        if not self.module:
            cargo_build(PEERS_FOLDER / self.name, "--examples")
        # PyTorch is several gigabytes, and of no use without an NVIDIA card.
        elif self.kind != "cuda" or shutil.which("nvidia-smi"):
            _attempt(sys.executable, "-m", "pip", "install", "--quiet", *self.packages)


_ORT = ("onnx", "onnxruntime")
PEERS = (
    Peer("ort-webgpu", "portable", "ort", (*_ORT, "onnxruntime-ep-webgpu")),
    Peer("ncnn", "portable", "ncnn_vulkan", ("ncnn",)),
    Peer("burn", "portable"),
    Peer("torch-eager", "cuda", "pytorch", ("torch",)),
    Peer("torch-compile", "cuda", "pytorch", ("torch",)),
    Peer("torch-cpu", "cpu", "pytorch", ("torch",), MANY_CALLS),
    Peer("rten", "cpu", most_calls=MANY_CALLS),
    Peer("ort-cpu", "cpu", "ort", _ORT),
)


def cargo_build(crate: Path, *options: str) -> bool:
    place = ("--manifest-path", str(crate / "Cargo.toml"), "--target-dir", str(TARGET))
    return _attempt("cargo", "build", "--release", *place, *options)


def _attempt(*command: str) -> bool:
    """A peer that cannot be set up does not stop the rest. The report lists it as missing."""
    print("setup:", *command, file=sys.stderr)
    return bool(shutil.which(command[0])) and subprocess.run(command).returncode == 0
