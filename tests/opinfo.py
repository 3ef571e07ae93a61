"""The inputs with which PyTorch tests its own operators."""

import torch


def samples(name, variant, device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if (op.name, op.variant_test_name) == (name, variant))
    return list(info.sample_inputs(device, torch.float32, requires_grad=True))
