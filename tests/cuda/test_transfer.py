"""Tensors of any type and shape cross to the GPU and back in one copy each way."""

import torch

from lorgnette.ops.transfer import download, upload

GPU = torch.device("cuda", 0)


def test_a_round_trip_changes_no_value(gpu):
    tensors = [
        torch.tensor([True, False, True]),
        torch.tensor([[2**53, -1], [7, 0], [1, 2]]).T,
        torch.empty(2, 0, dtype=torch.int32),
        torch.tensor([1e-45, torch.inf, 1 / 3]),
        torch.rand(3, 1, dtype=torch.float64),
        torch.arange(5, dtype=torch.uint8),
    ]
    uploaded = upload(tensors, GPU)
    for tensor in uploaded:
        assert tensor.device == GPU
        assert tensor.data_ptr() % 16 == 0
    torch.testing.assert_close(download(uploaded), tensors, rtol=0, atol=0)
    assert gpu is None or (gpu.uploads, gpu.waits) == (1, ["cpu"])


def test_a_later_upload_does_not_overwrite_one_that_is_under_way(gpu):
    uploaded = [upload([torch.full((1 << 16,), value)], GPU)[0] for value in range(50)]
    assert torch.stack(uploaded).amax(1).tolist() == list(range(50))
    assert torch.stack(uploaded).amin(1).tolist() == list(range(50))
