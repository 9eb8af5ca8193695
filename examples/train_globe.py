"""Trains a small forecast model on a latitude-longitude grid, whose longitude wraps.

The weather is noise that moves one cell east in each step, across the date line too. Under
`torchrun --standalone --nproc-per-node 2 train_globe.py`, each process holds a band of longitudes,
and attention exchanges their halos. The result is the same.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rafters.attention import NeighborhoodAttention2D
from rafters.linalg import replace_linears

HAS_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
DEVICE = "cuda" if HAS_GPUS else "cpu"
LATITUDES, LONGITUDES, WIDTH = 6, 12, 32


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read_out = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.attention = NeighborhoodAttention2D(WIDTH, 1, 3, wrap=(False, True), rel_pos_bias=True)

    def forward(self, weather: Tensor) -> Tensor:
        """From `[batch, latitude, longitude, 1]` to the same a step later."""
        x = self.embed(weather)
        return self.read_out(x + self.attention(x))


def squared_errors(model: nn.Module, mesh: DeviceMesh | None) -> Tensor:
    """For each longitude, on new weather. A real loader would read only this process's band."""
    now = torch.randn(16, LATITUDES, LONGITUDES, 1).to(DEVICE)
    later = now.roll(1, dims=2)
    if mesh is not None:
        now, later = (distribute_tensor(x, mesh, [Shard(2)]) for x in (now, later))
    errors = (model(now) - later).square().mean((0, 1, 3))
    return errors.full_tensor() if isinstance(errors, DTensor) else errors


def main() -> None:
    mesh = None
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if HAS_GPUS else "gloo")
        mesh = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)  # plain parameters count as replicated, so they must start equal
    model = Forecaster().to(DEVICE)
    replace_linears(model)  # nn.Linear cannot take a sharded grid
    # Only the position bias can tell east from west, so it gets a faster rate.
    rates = [(p, 0.3 if name.endswith("rpb") else 3e-3) for name, p in model.named_parameters()]
    optimizer = torch.optim.Adam([{"params": p, "lr": rate} for p, rate in rates])
    for _ in range(60):
        optimizer.zero_grad()
        squared_errors(model, mesh).mean().backward()
        optimizer.step()

    errors = squared_errors(model, mesh)
    if mesh is None or mesh.get_rank() == 0:
        print(f"variance explained: {1 - errors.mean():.4f}, at the date line: {1 - errors[0]:.4f}")
    if mesh is not None:
        dist.barrier()  # a process may abort if it exits while gloo still holds its last tensors
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
