import torch

from sgl_eagle.runtime.cpu import slots

REQUESTS = torch.tensor([2, 0, 1])
STARTS, ENDS = torch.tensor([1, 4, 0]), torch.tensor([3, 4, 3])


def table():
    return torch.arange(24, dtype=torch.int32).view(3, 8)


def test_writes_each_requests_range_in_order():
    written, expected = table(), table()
    slots.assign_req_to_token_pool_cpu(REQUESTS, written, STARTS, ENDS, torch.arange(90, 96), 8)
    expected[2, 1:3], expected[1, :3] = torch.tensor([90, 91]), torch.tensor([92, 93, 94])
    assert torch.equal(written, expected)


def test_reads_each_requests_range_in_order():
    out = torch.zeros(6, dtype=torch.long)
    slots.assign_extend_cache_locs_cpu(REQUESTS, table(), STARTS, ENDS, out, 8)
    assert out.tolist() == [17, 18, 8, 9, 10, 0]


def test_draft_slots_follow_each_prefix():
    out = torch.empty(12, dtype=torch.long)
    slots.assign_draft_cache_locs_contiguous_cpu(REQUESTS, table(), STARTS, out, 8, 2, 2)
    assert out.tolist() == [17, 18, 19, 20, 4, 5, 6, 7, 8, 9, 10, 11]


def test_accepted_slots_are_packed_to_the_front():
    out = torch.zeros(6, dtype=torch.long)
    slots.fill_accept_out_cache_loc_cpu(torch.tensor([[0, 2, -1], [4, -1, -1]]), table()[1], out)
    assert out.tolist() == [8, 10, 12, 0, 0, 0]
