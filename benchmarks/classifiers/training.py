"""An ordinary PyTorch training loop: AdamW in one cycle, on randomly mirrored images."""

import io
from pathlib import Path

import numpy as np
import torch
from tqdm.auto import trange

from benchmarks.classifiers.tasks import Rows, Task, as_inputs
from benchmarks.common import write_whole

_WEIGHT_DECAY = 0.05


def trained(task: Task, rows: Rows, seed: int, checkpoint: Path) -> torch.nn.Module:
    """The task's network in eval mode. It is trained unless `checkpoint` exists."""
    torch.manual_seed(seed)
    module = task.model()
    if not checkpoint.exists():
        _train(module, task, rows, np.random.default_rng(seed))
        content = io.BytesIO()
        torch.save(module.state_dict(), content)
        write_whole(checkpoint, content.getvalue())
    module = task.model()
    module.load_state_dict(torch.load(checkpoint))
    return module.eval()


def _train(module: torch.nn.Module, task: Task, rows: Rows, rng: np.random.Generator) -> None:
    module.to(memory_format=torch.channels_last).train()
    steps = len(rows.y) // task.batch_size
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, task.learning_rate, steps * task.epochs, pct_start=0.1, cycle_momentum=False
    )
    for _ in trange(task.epochs, desc="training", unit="epoch"):
        order = rng.permutation(len(rows.y))[: steps * task.batch_size]
        for x, y in map(rows.take, order.reshape(steps, -1)):
            if x.ndim == 4:
                is_mirrored = rng.random(len(x)) < 0.5
                x[is_mirrored] = x[is_mirrored, :, ::-1]
            logits = module(torch.from_numpy(as_inputs(x)))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(y)).backward()
            optimizer.step()
            schedule.step()
