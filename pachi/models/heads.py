"""A trained model's heads as one module, from feature maps to calibrated probabilities."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pachi._plumbing.files import file_digest
from pachi.errors import InputError
from pachi.models.description import HEADS_FILE, Task, read_view
from pachi.models.network import SwinHead


class Heads(nn.Module):
    # The pooled features of the training tiles, by which a correction standardises its own.
    training_mean: Tensor
    training_std: Tensor
    anchors: Tensor  # The coarse maps of some training tiles, whose classes a correction must keep.

    def __init__(self, channels: int, tasks: Mapping[str, Task]) -> None:
        super().__init__()
        self.temperatures = [task.temperature for task in tasks.values()]
        self.tasks = nn.ModuleDict(
            {
                name: nn.ModuleList(
                    SwinHead(channels, len(task.classes), task.attention_heads)
                    for _ in range(task.members)
                )
                for name, task in tasks.items()
            }
        )
        self.register_buffer("training_mean", torch.zeros(channels))
        self.register_buffer("training_std", torch.ones(channels))
        self.register_buffer("anchors", torch.zeros(0, channels))
        self.eval()

    def members(self, task: str) -> list[SwinHead]:
        return [head for head in self.tasks[task].children() if isinstance(head, SwinHead)]

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The fields of ``Scores``: probabilities, and the first task's evidence."""
        probabilities, evidence = [], []
        for task, temperature in zip(self.tasks, self.temperatures, strict=True):
            explained = [head.explain(maps) for head in self.members(task)]
            logits, shares = (
                torch.stack(part).mean(dim=0) for part in zip(*explained, strict=True)
            )
            probabilities.append((logits / temperature).softmax(dim=1))
            evidence.append(shares - shares.mean(dim=1, keepdim=True))
        return torch.cat(probabilities, dim=1), evidence[0]


def save_heads(heads: nn.Module, folder: Path, halved: bool = False) -> str:
    """Write the weights, and return their SHA-256. ``halved`` puts matrices in half precision."""
    path = folder / HEADS_FILE
    state = {
        name: (value.half() if halved and value.ndim > 1 else value).contiguous()
        for name, value in heads.state_dict().items()
    }
    save_file(state, path)
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
    return file_digest(path)


def head_weights(folder: Path) -> dict[str, Tensor]:
    path = folder / HEADS_FILE
    if not path.is_file() or file_digest(path) != read_view(folder).heads_sha256:
        raise InputError(f"{path} is missing or is not the file that model.json describes.")
    return load_file(path)


def load_heads(folder: Path) -> Heads:
    description, state = read_view(folder), head_weights(folder)
    heads = Heads(description.channels, description.tasks)
    heads.anchors = state.setdefault("anchors", heads.anchors).float()  # Format 1 has none.
    heads.load_state_dict(state)
    return heads
