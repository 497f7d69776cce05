"""A fault that only the device sees reaches the thread that caused it, and any that uses the faulty result."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vkgemm.torch._device import faults


@pytest.fixture
def other():
    """Calls a function in a second thread, which lives on."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(params=["eager", "compiled"])
def look_up(request):
    """Row `row` of four, once its dispatches are cached or its graph is captured."""
    torch.compiler.reset()
    table = torch.arange(4.0, device="vk")[:, None]
    embed = torch.compile(lambda *args: torch.embedding(*args), backend="vkgemm", disable=request.param == "eager")

    def look_up(row):
        return embed(table, torch.tensor([row], device="vk"))

    assert [look_up(1).item() for _ in range(3)] == [1] * 3
    return look_up


def test_a_fault_reaches_its_own_thread_and_no_other(look_up, other):
    unrelated = torch.ones(1, device="vk")
    wrong = look_up(9)
    assert other(lambda: (unrelated.item(), look_up(2).item(), torch.vk.synchronize())) == (1, 2, None)
    with pytest.raises(IndexError, match="out of range"):
        wrong.item()
    assert look_up(3).item() == 3


def test_a_thread_that_reads_on_is_not_told_of_a_later_fault_of_another(look_up, other):
    right, wrong = look_up(2), other(look_up, 9)
    assert right.item() == 2
    with pytest.raises(IndexError):
        other(wrong.item)
    assert other(lambda: look_up(3).item()) == 3


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x * 2 + 1, lambda x: torch.rand_like(x) + x])
def test_a_faulty_result_that_is_handed_over_raises_where_it_is_read(look_up, other, use):
    for _ in range(2):
        with pytest.raises(IndexError):
            use(other(look_up, 9)).item()
        assert look_up(2).item() == 2
        with pytest.raises(IndexError):
            other(torch.vk.synchronize)


def test_a_fault_in_the_backward_pass_reaches_its_caller_once():
    class Picks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, row):
            ctx.row = row
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            dy.sum().item()  # a read in autograd's thread
            return dy[torch.tensor([ctx.row, 0], device="vk")], None

    def gradient(row):
        x = torch.ones(2, device="vk", requires_grad=True)
        return torch.autograd.grad(Picks.apply(x, row).sum(), x)[0].tolist()

    with pytest.raises(IndexError):
        gradient(5)
    assert gradient(1) == [1, 1]


def test_threads_that_take_turns_and_never_read_keep_little(look_up, other):
    for _ in range(3 * faults.MOST_UNREAD):
        look_up(1), other(look_up, 2)
    assert len(faults.this_thread.unread) <= faults.MOST_UNREAD + 1
    other(torch.vk.synchronize)


def test_many_threads_each_get_their_own_answers(look_up):
    def answers(seed):
        found = []
        for row in torch.randint(6, (30,), generator=torch.Generator().manual_seed(seed)).tolist():
            try:
                found.append(look_up(row).item() == row)
            except IndexError:
                found.append(row > 3)
        return found

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answers, range(4))) == [[True] * 30] * 4
