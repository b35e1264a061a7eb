"""An ordinary torchrun script, which knows nothing of raypar: DDP in bfloat16, with a loader's workers."""

import os

import torch
from torch.distributed import destroy_process_group, get_rank, init_process_group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    init_process_group("nccl")
    torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    dataset = TensorDataset(inputs, inputs @ torch.randn(8, 1))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 8, sampler=sampler, num_workers=2, pin_memory=True)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
    model = DistributedDataParallel(layers.cuda(), device_ids=[local_rank])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for rows, targets in loader:
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.mse_loss(model(rows.cuda(non_blocking=True)), targets.cuda())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    error = torch.nn.functional.mse_loss(layers(inputs.cuda()), dataset.tensors[1].cuda()) / dataset.tensors[1].var()
    print(f"rank {get_rank()} has error {error:.4f}")
    destroy_process_group()
