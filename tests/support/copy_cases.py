"""The rule of copy drafts in plain Python, and seeded batches to hold the kernels against it."""

import random

import torch

from sgl_eagle.kernels.copy_drafts import MAX_MATCH, batch_of


def by_the_rule(history, root, chain, min_match, depth):
    tokens, length, steps = [*history, root], len(history), len(chain)
    match = end = 0
    for e in range(length):
        m = 0
        while m < MAX_MATCH and m <= e and tokens[e - m] == tokens[length - m]:
            m += 1
        if m and m >= match:
            match, end = m, e
    copy = [tokens[end + 1 + k % (length - end)] if match else -1 for k in range(depth + 1)]
    fork = next((k for k in range(steps) if copy[k] != chain[k]), steps)
    agreed = steps > 0 and fork == steps
    chosen = match > 0 and copy[0] >= 0 and (agreed or match + fork >= min_match)
    drafts = [max(token, 0) for token in copy] if chosen else chain + [0] * depth
    return drafts[:depth], [match, fork, chain[fork] if fork < steps else -1, int(chosen), *copy]


def expected_outputs(table, rows, lengths, chains, settings, drafts, report):
    """The drafts, the report and the table, as lists."""
    (steps, min_match), depth, width = settings.tolist(), drafts.shape[1], table.shape[1]
    table, all_drafts, reports = table.tolist(), [], []
    for row, length, (root, *chain) in zip(
        rows.tolist(), lengths.tolist(), chains.tolist(), strict=True
    ):
        has_row = row >= 0 and length <= width
        history = table[row][:length] if has_row else []
        own, line = by_the_rule(history, root, chain[:steps], min_match, depth)
        all_drafts.append(own)
        reports.append(line)
        if has_row:
            table[row] = [*history, root, *own, *table[row][length + 1 + depth :]][:width]
    return [all_drafts, reports, table]


def _random_text(rng, length):
    """Noise, short periods and quotations of itself, from few tokens, so that matches tie."""
    alphabet, text = rng.choice([[0], [0, 1], [-1, 0, 1, 2], [-2, -1, *range(40)]]), []
    while len(text) < length:
        start, size = rng.randint(0, len(text)), rng.randint(1, 50)
        noise = rng.choices(alphabet, k=size)
        text += rng.choice([noise, noise[: rng.randint(1, 5)] * 9, text[start : start + size]])
    return text[:length]


def random_batch(seed, batch=4, width=None, depth=None, max_steps=None):
    """The rows are cut from one text, so that a read past either end of a request finds a match."""
    rng = random.Random(seed)
    width = width or rng.choice([1, 9, 70, 300, 700])
    depth = depth or rng.choice([1, 2, 3, 7, 15, 31, 40])
    max_steps = rng.randint(0, min(depth, 4)) if max_steps is None else max_steps
    text = _random_text(rng, (batch + 2) * width + 1 + max_steps)
    rows = [row if rng.random() < 0.9 else -1 for row in rng.sample(range(batch + 1), batch)]
    edges = [0, 1, max(width - depth, 0), width - 1, width, width + 1]
    lengths = [rng.choice(edges) if rng.random() < 0.3 else rng.randint(0, width) for _ in rows]
    starts = [max(row, 0) * width + length for row, length in zip(rows, lengths, strict=True)]
    chains = [
        [max(token, 0) + (rng.random() < 0.1) for token in text[start : start + 1 + max_steps]]
        for start in starts
    ]
    table = torch.tensor(text[: (batch + 1) * width], dtype=torch.int32).view(-1, width)
    settings = rng.randint(0, max_steps), rng.choice([1, 2, 4, 8, MAX_MATCH, MAX_MATCH + 1])
    return batch_of(table, rows, lengths, chains, *settings, depth)


def report_from_a_far_row(copy_drafts, device):
    """Of a row beyond element 2**31, at the end of 16 million tokens. No other row is touched."""
    width = 1 << 24
    table = torch.empty((129, width), dtype=torch.int32, device=device)
    table[128] = torch.arange(width)
    table[128, -6:-4] = table[128, -100:-98]
    report = copy_drafts(*batch_of(table, [128], [width - 4], [[width - 98]], 0, 3, depth=3))[1]
    return [*report[0, :4].tolist(), *(table[128, -4:] - width).tolist()]


FAR_ROW_REPORT = [3, 0, -1, 1, -98, -97, -96, -95]
