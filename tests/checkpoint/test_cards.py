"""A rank's use of CUDA's generators and pinned memory, against a stand-in for `torch.cuda`."""

import contextlib
import gc

import pytest
from checkpoint.launching import need_torch
from checkpoint.threads import resume, save

from hirsel.checkpoint.state import generators


class FakeCuda:
    """This stand-in has the CPU's generators, and notes the cards on which CUDA would open a context."""

    def __init__(self, torch, count, used, current=0):
        self.default_generators = [torch.Generator().manual_seed(card) for card in range(count)]
        self.used, self.current, self.contexts, self.pinned = set(used), current, set(used), []
        self._torch = torch

    def draw(self, card):
        return self._torch.rand(2, generator=self.default_generators[card]).tolist()

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return len(self.default_generators)

    def current_device(self):
        return self.current

    def memory_reserved(self, card):
        return 2**21 * (card in self.used)

    def synchronize(self, device):
        self.contexts.add(device.index)

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.contexts.add(self.current)
        self.pinned.append("pin")
        return 0

    def cudaHostUnregister(self, address):
        self.contexts.add(self.current)
        self.pinned.append("unpin")


@pytest.fixture
def new_cards(monkeypatch):
    """This fixture gives PyTorch new cards, as a new attempt would have."""
    need_torch()
    import torch

    def install(*arguments, **options):
        monkeypatch.setattr(torch, "cuda", cuda := FakeCuda(torch, *arguments, **options))
        return cuda

    return install


def saved_draws(cuda, used, path):
    """Draw on each card, save, and return what each card draws next."""
    for card in used:
        cuda.draw(card)
    save({}, path)
    return [cuda.draw(card) for card in used]


@pytest.mark.parametrize(
    ("used_at_resume", "current", "takers"),
    [([0, 2], 0, [0, 2]), ([0, 2], 2, [0, 2]), ([0], 0, [0, 2]), ([], 0, [0, 2]), ([1, 3], 1, [1, 3])],
)
def test_every_used_cards_generator_goes_on(new_cards, path, used_at_resume, current, takers):
    expected = saved_draws(new_cards(4, used=[0, 2]), [0, 2], path)
    cuda = new_cards(4, used=used_at_resume, current=current)

    resume({}, path)

    assert [cuda.draw(card) for card in takers] == expected
    fresh, others = new_cards(4, used=[]), sorted({0, 1, 2, 3} - set(takers))
    assert [cuda.draw(card) for card in others] == [fresh.draw(card) for card in others]


def test_a_card_whose_memory_was_freed_keeps_its_generator(new_cards, path):
    expected = saved_draws(new_cards(2, used=[0]), [0, 1], path)
    cuda = new_cards(2, used=[0])

    resume({}, path)

    assert [cuda.draw(0), cuda.draw(1)] == expected


def test_an_attempt_with_fewer_cards_resumes(new_cards, path):
    expected = saved_draws(new_cards(2, used=[0, 1]), [0, 1], path)
    cuda = new_cards(1, used=[0])

    resume({}, path)

    assert cuda.draw(0) == expected[0]


def test_one_cards_generator_keeps_its_released_name_and_follows_the_rank(new_cards, path):
    expected = saved_draws(new_cards(4, used=[3]), [3], path)
    assert [name for name in generators.global_states() if "cuda" in name] == ["<torch.cuda>"]
    cuda = new_cards(4, used=[1, 2], current=2)

    resume({}, path)

    assert [cuda.draw(2)] == expected


def test_pinning_opens_no_context_on_another_ranks_card(new_cards, path):
    cuda = new_cards(2, used=[1])
    import torch

    class OnCard(torch.Tensor):
        is_cpu, is_cuda, device = False, True, torch.device("cuda:1")

    save({"weights": torch.ones(8).as_subclass(OnCard)}, path)
    gc.collect()

    assert (cuda.pinned, cuda.contexts, cuda.current) == (["pin", "unpin"], {1}, 0)
