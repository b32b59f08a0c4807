"""The token table, under random sequences of lookups, other passes and new requests."""

import itertools
import random
import sys
from dataclasses import dataclass, field
from unittest.mock import Mock, patch

import pytest
import torch

# SGLang can be imported only in a server. The table asks it one question, and on a CPU it says no.
with patch.dict(sys.modules, {"sglang.srt.utils": Mock(is_pin_memory_available=lambda _: False)}):
    from sgl_eagle.runtime.speculation.copying.table import TokenTable

ROWS, WIDTH, DEPTH = 3, 700, 7
VOCABULARY = PLACEHOLDER = 1_000_000
REJECTED = VOCABULARY - 1


@dataclass(eq=False)
class Request:
    """SGLang's, with tokens that no other request has."""

    text: list[int]
    origin_input_ids: list[int]
    # The tokens on the device. The last is the root, which the next pass writes.
    length: int
    output_ids: list[int] = field(default_factory=list)
    # The positions that the host has lacked at some lookup that followed another kind of pass.
    may_be_blank: set[int] = field(default_factory=set)
    was_looked_up: bool = False

    def receive(self):
        self.output_ids = self.text[len(self.origin_input_ids) : self.length]


def new_request(number, prompt_length):
    text = [*range(number * WIDTH, (number + 1) * WIDTH)]
    if number % 3 == 0:
        text[prompt_length // 2] = PLACEHOLDER
    request = Request(text, text[:prompt_length], prompt_length + 1)
    request.receive()
    return request


def new_table():
    table = TokenTable(ROWS, WIDTH, VOCABULARY, "cpu")
    table.tokens.fill_(REJECTED)
    return table


def look_up(table, batch, rng):
    """Check what the kernel may read, then append a root and drafts as it does."""
    rows = table.rows_for(batch)
    assert len({row.index for row in rows}) == len(batch)
    for request, row in zip(batch, rows, strict=True):
        root, tokens = request.length - 1, table.tokens[row.index]
        if not request.was_looked_up:
            on_host = len(request.origin_input_ids) + len(request.output_ids)
            request.may_be_blank.update(range(on_host, root))
        found = enumerate(zip(tokens[:root].tolist(), request.text, strict=False))
        for at, token, own in [(at, token, own) for at, (token, own) in found if token != own]:
            assert token == -1
            assert own == PLACEHOLDER or at in request.may_be_blank
        assert PLACEHOLDER not in tokens
        new = 1 + rng.randint(0, DEPTH)
        drafts = request.text[root : root + new] + [REJECTED] * (1 + DEPTH - new)
        tokens[root : root + 1 + DEPTH] = torch.tensor(drafts)
        request.receive()
        request.length, request.was_looked_up = request.length + new, True


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_row_holds_its_own_request_s_tokens_and_no_other_s(seed, overlap):
    rng, table = random.Random(seed), new_table()
    arrivals = (new_request(number, rng.randint(1, 400)) for number in itertools.count())
    running = [next(arrivals) for _ in range(ROWS + 2)]
    for _ in range(150):
        batch = rng.sample(running, rng.randint(1, ROWS))
        # Under overlap the host lacks only the latest pass's tokens.
        late = batch if overlap else []
        event = rng.choices(["lookup", "pass", "retraction", "end"], [6, 2, 1, 1])[0]
        if event == "lookup":
            look_up(table, batch, rng)
        elif event == "end":
            running[running.index(batch[0])] = next(arrivals)
        else:
            table.note_pass(batch)
            for request in batch:
                if event == "retraction":  # Of a request that came as embeddings.
                    request.length = len(request.origin_input_ids)
                request.receive()
                request.length += 1 if event == "retraction" else rng.choice([1, 1 + DEPTH])
                request.was_looked_up = False
        for request in running:
            if request not in late:
                request.receive()
        running = [each if each.length < WIDTH - 2 * DEPTH else next(arrivals) for each in running]


def test_a_run_is_forgotten_after_another_pass_or_the_loss_of_its_row():
    table, requests = new_table(), [new_request(number, 10) for number in range(ROWS)]
    for row in table.rows_for(requests):
        row.run = 9
    assert table.runs([*requests, new_request(ROWS, 10)]) == [9, 9, 9, 0]
    table.note_pass(requests[:1])
    table.rows_for(requests[:2])
    assert table.runs(requests) == [0, 9, 0]


def test_a_request_longer_than_its_row_fills_only_that_row():
    table, request = TokenTable(2, 8, VOCABULARY, "cpu"), new_request(1, 20)
    table.tokens.fill_(REJECTED)
    table.rows_for([request])
    assert table.tokens.tolist() == [request.text[:8], [REJECTED] * 8]
