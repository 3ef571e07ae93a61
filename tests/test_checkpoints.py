"""Old weights must give the answers that their own library gave."""

import pytest
import torch
import torch.nn.functional as F
from oracle import random_tensor
from torch import nn

import voxtile as vt
import voxtile.spconv.pytorch as spconv


def saved_as(layout, matrices, is_plain_product):
    """`matrices` is [*kernel, Ci, Co]. A plain product's memory is [Ci, Co] in every layout."""
    arranged = {"RSCK": matrices, "RSKC": matrices.mT, "KRSC": matrices.movedim(-1, 0)}[layout]
    return matrices.reshape(arranged.shape) if is_plain_product else arranged.contiguous()


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("outputs", [3, 5])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (1, 1), (1, 2)])
@pytest.mark.parametrize("layout", ["RSCK", "RSKC", "KRSC"])
def test_layouts(layout, kernel, stride, outputs, is_native):
    x = random_tensor(40, (5, 5, 5), 3, "cpu")
    matrices = torch.randn(kernel, kernel, kernel, 3, outputs)
    layer = (vt.nn.SparseConv if is_native else spconv.SparseConv3d)(
        3, outputs, kernel, stride, bias=False
    )
    model = nn.ModuleDict({"conv": layer, "linear": nn.Linear(3, 3)})
    state = model.state_dict()
    saved = state["conv.weight"] = saved_as(layout, matrices, kernel == stride == 1)
    converted = vt.convert_spconv_weights(state, model, layout)
    model.load_state_dict(converted)
    assert state["conv.weight"] is saved and converted._metadata == state._metadata
    out = layer(x if is_native else spconv.SparseConvTensor(x.features, x.coords, x.shape, 1))
    expected = F.conv3d(x.dense(), matrices.permute(4, 3, 0, 1, 2), stride=stride)
    torch.testing.assert_close(out.dense(), expected)


@pytest.mark.parametrize(
    ("key", "layout", "message"),
    [
        ("weight", "1.x", "layout must be one of RSCK"),
        ("weight", "RSKC", "not the RSKC layout of 4 to 8 channels"),
        ("module.weight", "RSCK", "none of the model's sparse weights"),
    ],
)
def test_refusals(key, layout, message):
    with pytest.raises(ValueError, match=message):
        vt.convert_spconv_weights({key: torch.ones(3, 3, 4, 8)}, spconv.SubMConv2d(4, 8, 3), layout)
