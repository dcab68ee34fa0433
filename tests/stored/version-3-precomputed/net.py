import torch


def build():
    return torch.nn.Conv3d(1, 2, 3)
