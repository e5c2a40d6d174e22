"""The simulated accelerator must compute what the CPU does, and must not overlook what it is there to catch."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn


def test_the_simulated_accelerator():
    subprocess.run([sys.executable, __file__], check=True, timeout=120)


def check_storage(device):
    tensor = torch.arange(6.0, device=device)
    view, storage = tensor[2:], tensor.untyped_storage()
    assert (type(view), view.device, view.data_ptr()) == (torch.Tensor, device, tensor.data_ptr() + 8)
    assert (view.untyped_storage()._cdata, storage.nbytes()) == (storage._cdata, 24)
    torch.empty(0, device=device).set_(storage, 3, (2,), (2,)).zero_()
    tensor.resize_(1000)
    assert view.tolist() == [2, 0, 4, 0]
    memory = weakref.ref(storage.host)
    del tensor, view, storage
    assert memory() is None


def check_gradients(device):
    def gradients(network, images):
        (slopes,) = torch.autograd.grad(network(images.requires_grad_()).sum(), images, create_graph=True)
        slopes.square().sum().backward()
        return network[0].weight.grad

    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 1))
    images = torch.randn(3, 1, 4, 4)
    expected = gradients(copy.deepcopy(network), images.clone())
    assert torch.equal(gradients(copy.deepcopy(network.to(device)), images.to(device)).cpu(), expected)


def check_refusals(there, here):
    for mistake in (lambda: there + here, lambda: here[there], lambda: here[0].add_(there[0])):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()


def check_waits(there, here):
    simulated.waits.clear()
    simulated.uploaded_bytes = 0
    there.copy_(here, non_blocking=True)[there % 2].mul(here[0]).sort()
    assert (simulated.waits, simulated.uploaded_bytes) == ([], here.nbytes)
    for cause, action in {
        "copy to the host": there.tolist,
        "item": there[0].item,
        "nonzero": there.nonzero,
        "indexing by a mask": lambda: there[there > 0],
        "equal": lambda: torch.equal(there, there),
        "blocking copy to the device": lambda: there[here],
    }.items():
        simulated.waits.clear()
        action()
        assert simulated.waits == [cause]


if __name__ == "__main__":
    import simulated  # beside this script

    sim = simulated.install()
    torch.manual_seed(0)
    check_storage(sim)
    check_gradients(sim)
    check_refusals(torch.arange(3, device=sim), torch.arange(3))
    check_waits(torch.arange(3, device=sim), torch.arange(3))
