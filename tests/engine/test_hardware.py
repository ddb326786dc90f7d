import pytest
import torch

from forearm.core.errors import InputError
from forearm.engine.hardware import select_hardware


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({"avx512_bf16": True}, torch.bfloat16), ({"avx512_bf16": False}, torch.float32), ({}, torch.float32)],
)
def test_select_hardware_derives_dtype_from_cpu_capabilities(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert select_hardware("cpu").dtype == expected


def test_select_hardware_defaults_to_float32_without_get_capabilities(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert select_hardware("cpu").dtype == torch.float32


@pytest.mark.parametrize(("device", "cause"), [("gpu", "not a torch device"), ("xla", "has no xla device")])
def test_select_hardware_rejects_invalid_device(device, cause):
    with pytest.raises(InputError, match=f"device={device}: .*{cause}"):
        select_hardware(device)
