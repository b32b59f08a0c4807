import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_eagle.runtime.tools.choices import start_in_order


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.permutations([0, 1, 2] * 3))
def test_choices_start_in_order_and_lose_nothing(indexes):
    outputs = [{"index": index, "step": step} for step, index in enumerate(indexes)]

    async def source():
        for output in outputs:
            yield output

    async def collect():
        return [output async for output in start_in_order(source())]

    ordered = asyncio.run(collect())
    assert list(dict.fromkeys(output["index"] for output in ordered)) == [0, 1, 2]
    assert sorted(ordered, key=lambda o: o["index"]) == sorted(outputs, key=lambda o: o["index"])


def test_closing_the_stream_closes_its_source_which_aborts_the_request():
    closed = []

    async def source():
        try:
            yield {"index": 0}
        finally:
            closed.append(True)

    async def leave_early():
        stream = start_in_order(source())
        await anext(stream)
        await stream.aclose()
        assert closed

    asyncio.run(leave_early())
