"""A training loop without Ray that keeps its losses, logged to TensorBoard and wandb.

Set WANDB_MODE=offline to try it without an account.
"""

import torch
import wandb
from tensorboardX import SummaryWriter

from leakguard import Guard, log_metrics

model = torch.nn.Sequential(torch.nn.Linear(64, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 1))
losses = []

with (
    Guard(output_dir="runs/loop") as guard,
    SummaryWriter("runs/loop") as writer,
    wandb.init(project="leakguard") as run,
):
    for step in range(1, 61):
        loss = model(torch.randn(256, 64)).square().mean()
        losses.append(loss)  # The leak: each loss keeps its graph.
        log_metrics(guard.step(), step, tensorboard=writer, wandb=run)

for finding in guard.findings:
    print(finding.verdict, finding.kind, finding.holder, finding.source)
