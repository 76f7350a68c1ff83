import json

import pytest
import safetensors.torch
import torch

from pose_kernels.io import InputError
from pose_kernels.models import CTP, HourglassGCN, RayGCN
from pose_kernels.models.network import Network


def test_save_and_load_round_trip(tmp_path):
    network = RayGCN(widths=(8, 12, 16), stages=1)
    network.save(tmp_path / "small.safetensors")
    loaded = Network.load(tmp_path / "small.safetensors")
    assert type(loaded) is RayGCN and loaded.config == network.config and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), atol=1e-6, rtol=1e-3)
    with pytest.raises(InputError, match="contains network hourglass-gcn, expected ctp"):
        CTP.load(tmp_path / "small.safetensors")


@pytest.mark.parametrize(
    ("version", "value", "cause"),
    [
        (2, 0.0, "format_version 2 needs a newer release"),
        (1, torch.nan, "not finite"),
        (1, 0.0, "Missing key"),
    ],
)
def test_invalid_file_raises_a_one_line_error(tmp_path, version, value, cause):
    header = json.dumps({"format_version": version, "network": "ctp", "config": {}})
    tensors = {"weight": torch.tensor([value])}
    safetensors.torch.save_file(tensors, tmp_path / "bad.safetensors", {"pose_kernels": header})
    with pytest.raises(InputError, match=rf"^[^\n]*bad\.safetensors[^\n]*{cause}[^\n]*$"):
        Network.load(tmp_path / "bad.safetensors")


def test_pickle_file_raises(tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="not a pose_kernels weights file"):
        Network.load(tmp_path / "weights.pt")


def test_unnamed_subclass_shares_its_parents_files_but_not_its_registry_entry(tmp_path):
    class Doubled(HourglassGCN):
        def forward(self, poses):
            return 2 * super().forward(poses)

    network = Doubled.preset("paper", views=1, widths=(4, 4, 4))
    network.save(path := tmp_path / "doubled.safetensors")
    as_subclass, as_parent = Doubled.load(path), Network.load(path)
    assert [type(network), type(as_subclass), type(as_parent)] == [Doubled, Doubled, HourglassGCN]
    assert type(HourglassGCN.preset("paper", widths=(4, 4, 4))) is HourglassGCN
    poses = torch.randn(2, 1, 17, 2)
    assert torch.equal(as_subclass(poses), 2 * as_parent(poses))


def test_unnamed_subclass_loads_the_shipped_weights():
    class Custom(RayGCN):
        pass

    assert type(Custom.pretrained()) is Custom and type(RayGCN.pretrained()) is RayGCN


def test_named_subclass_is_registered_under_its_name(tmp_path):
    class Named(HourglassGCN, name="test-named"):
        pass

    Named.preset("paper", widths=(4, 4, 4)).save(tmp_path / "named.safetensors")
    assert type(Network.load(tmp_path / "named.safetensors")) is Named
    with pytest.raises(ValueError, match="name 'ctp' belongs to CTP"):

        class Duplicate(CTP, name="ctp"):
            pass
