"""Facts about PyTorch, under spconv's names."""

import re

import torch

PYTORCH_VERSION = [int(part) for part in re.findall(r"\d+", torch.__version__)[:3]]
TORCH_HAS_AMP = True
is_amp_enabled = torch.is_autocast_enabled
