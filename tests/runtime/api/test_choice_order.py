"""The order in which the choices of a streamed chat start."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_eagle.runtime.api.replies import starting_in_order


@settings(derandomize=True, database=None)
@given(st.permutations([0, 0, 0, 1, 1, 2, 2, 3]))
def test_choices_start_in_order_and_keep_every_output(indexes):
    given_outputs = [{"index": index, "step": step} for step, index in enumerate(indexes)]

    async def outputs():
        for output in given_outputs:
            yield output

    async def collect():
        return [output async for output in starting_in_order(outputs())]

    def by_choice(outputs):
        return sorted(outputs, key=lambda output: output["index"])

    sent = asyncio.run(collect())
    assert list(dict.fromkeys(output["index"] for output in sent)) == [0, 1, 2, 3]
    assert by_choice(sent) == by_choice(given_outputs)


def test_closing_the_stream_closes_its_source_which_aborts_the_request():
    closed = []

    async def source():
        try:
            yield {"index": 0}
        finally:
            closed.append(True)

    async def leave_early():
        stream = starting_in_order(source())
        await anext(stream)
        await stream.aclose()
        assert closed

    asyncio.run(leave_early())
