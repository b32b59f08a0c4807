"""Stops, refusals and the SDKs on every route. The tiny model writes one letter a token."""

import random
import re

import anthropic
import openai
import pytest
import torch

from support.reference import Reference
from support.routes import MODEL, PROMPT, QUESTION, ROUTES, SAMPLING_ROUTES, Routes
from support.servers import OVERLAP, accepted, serve
from support.thinker import ANSWER

LENGTH = 60
streamed_or_whole = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module", params=["on", pytest.param("off", marks=pytest.mark.full)])
def server(request, tmp_path_factory, tiny_llama):
    flags = ["--drafter", tiny_llama[1]] if request.param == "on" else []
    flags += ["--speculation", request.param, "--served-model-name", MODEL, OVERLAP]
    with serve(tmp_path_factory.mktemp("api"), tiny_llama[0], *flags) as server:
        assert bool(accepted([server.generate([50], LENGTH)])) == (request.param == "on")
        yield server


@pytest.fixture(scope="module")
def routes(server):
    return Routes(server)


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama[0])


@pytest.fixture(scope="module")
def text(server, reference):
    """The answer that no stop cuts, which transformers confirms."""
    prompt = reference.tokenizer.encode(PROMPT)
    reply = server.generate(prompt, LENGTH)
    reference.assert_greedy(prompt, reply)
    assert len(reply["text"]) == LENGTH
    return reply["text"]


def stopped(text, stop, min_tokens=0):
    """The text and the token count that vLLM's rule gives."""
    for end in range(min_tokens + 1, len(text) + 1):
        if text[:end].endswith(stop):
            return text[: end - len(stop)], end
    return text, len(text)


class TestStops:
    @streamed_or_whole
    @pytest.mark.parametrize("route", SAMPLING_ROUTES)
    def test_a_stop_counts_only_after_min_tokens(self, routes, text, route, stream):
        stop = text[:2]
        expected = stopped(text, stop, 6)
        assert 6 < expected[1] < LENGTH
        assert routes.ask(route, stream, LENGTH, stop=[stop], min_tokens=6) == expected
        # A regex's match stays in the text.
        answer = routes.ask(route, stream, LENGTH, stop_regex=f"({stop})+", min_tokens=6)
        assert answer == (text[: expected[1]], expected[1])

    def test_any_stop_and_min_tokens_in_a_batch(self, server, text):
        rng, cases = random.Random(0), []
        for _ in range(24):
            start = rng.randrange(30)
            stop = text[start : start + rng.randint(1, 4)]
            least = rng.choice([0, start, start + len(stop) - 1, start + len(stop), LENGTH])
            cases.append((rng.choice(["stop", "stop_regex"]), stop, least, rng.random() < 0.3))
        params = [
            {"temperature": 0, "max_new_tokens": LENGTH, "min_new_tokens": least}
            | {kind: stop, "no_stop_trim": keeps}
            for kind, stop, least, keeps in cases
        ]
        body = {"text": [PROMPT] * len(cases), "sampling_params": params}
        whole = server.generate(None, 0, body)
        streamed = {step["index"]: step for step in server.stream(None, 0, body | {"stream": True})}
        for index, (_, stop, least, keeps) in enumerate(cases):
            cut, count = stopped(text, stop, least)
            for reply in (whole[index], streamed[index]):
                assert reply["text"] == (text[:count] if keeps else cut)
                assert len(reply["output_ids"]) == count
                assert "matched_tail" not in reply["meta_info"]["finish_reason"]

    def test_each_parallel_sample_waits_for_min_tokens(self, routes, text):
        fields = {"n": 2, "temperature": 0, "stop": text[0], "extra_body": {"min_tokens": 9}}
        reply = routes.openai.completions.create(model=MODEL, prompt=[PROMPT] * 2, **fields)
        assert [each.text for each in reply.choices] == [stopped(text[:16], text[0], 9)[0]] * 4

    @pytest.mark.parametrize(
        ("before", "stop"),
        [
            ("x" * 49, "ab"),  # SGLang sends on a whole reply's text at every 50th token.
            ("x", "<|user|>"),  # One token to the tokenizer, but spelled with eight.
            ("x", "你好"),  # Three tokens a character.
        ],
    )
    def test_no_part_of_a_stop_is_left_in_the_text(self, routes, before, stop):
        fields = {"regex": re.escape(f"{before}{stop}yyyy"), "stop": stop}
        for stream in (False, True):
            answer = routes.ask("completions", stream, 70, **fields)
            assert answer == (before, len((before + stop).encode()))

    @streamed_or_whole
    @pytest.mark.parametrize("route", ROUTES)
    def test_an_empty_stop_is_ignored(self, routes, text, route, stream):
        regex = {"stop_regex": ""} if route in SAMPLING_ROUTES else {}
        assert routes.ask(route, stream, 8, stop="", **regex) == (text[:8], 8)
        assert routes.ask(route, stream, 16, stop=["", text[3:6]]) == stopped(text, text[3:6])


class TestRefusals:
    @pytest.mark.parametrize(
        "pattern", ["(", "a{2,1}", "(" * 256, "a{99999999999}", ["a", "[z-a]"]]
    )
    def test_an_invalid_stop_regex(self, server, routes, pattern):
        for route in ("completions", "chat"):
            for stream in (False, True):
                with pytest.raises(openai.BadRequestError, match="stop_regex"):
                    routes.ask(route, stream, 4, stop_regex=pattern)
        for prompt in ("hi", ["a", "b"]):
            body = {"text": prompt, "sampling_params": {"stop_regex": pattern}}
            reply = server.post("/generate", body)
            assert reply.status_code == 400 and "stop_regex" in reply.text
            (event,) = server.stream(None, 4, body)
            assert event["error"]["code"] == 400

    @pytest.mark.parametrize(
        ("prompt", "name", "values"),
        [
            ("a", "sampling_params", []),
            ("a", "sampling_params", [{}, {}]),
            (["a", "b"], "sampling_params", [{}]),
            (["a", "b"], "return_logprob", [True]),
            (["a", "b"], "top_logprobs_num", []),
            (["a", "b"], "logprob_start_len", [0]),
            (["a", "b"], "token_ids_logprob", [[1]]),
        ],
    )
    def test_a_list_that_does_not_fit_the_batch(self, server, prompt, name, values):
        reply = server.post("/generate", {"text": prompt, name: values})
        assert reply.status_code == 400 and name in reply.text

    def test_one_prompt_takes_a_list_of_one(self, server, text):
        params = [{"temperature": 0, "max_new_tokens": 3}]
        assert (
            server.generate(None, 0, {"text": PROMPT, "sampling_params": params})["text"]
            == text[:3]
        )

    @streamed_or_whole
    def test_messages_has_status_400(self, routes, stream):
        for fields in ({"max_tokens": 5000}, {"max_tokens": 4, "extra_body": {"top_k": 0}}):
            with pytest.raises(anthropic.BadRequestError) as refusal:
                routes.message(stream, **fields)
            assert refusal.value.body["error"]["type"] == "invalid_request_error"

    @pytest.mark.parametrize(
        ("fields", "code"),
        [
            ({"input": "x" * 2000}, "context_length_exceeded"),
            ({"input": "x", "max_output_tokens": 2000}, "context_length_exceeded"),
            ({"input": "x", "top_p": 7}, "invalid_prompt"),
        ],
    )
    def test_a_responses_stream_does_not_blame_the_server(self, routes, fields, code):
        *_, last = routes.openai.responses.create(model=MODEL, stream=True, **fields)
        assert (last.type, last.response.error.code) == ("response.failed", code)
        with pytest.raises(openai.BadRequestError):
            routes.openai.responses.create(model=MODEL, **fields)


@streamed_or_whole
class TestAnthropic:
    def test_the_stop_reason_names_the_sequence(self, routes, text, stream):
        reply = routes.message(stream, max_tokens=LENGTH, stop_sequences=["zz", text[3:6]])
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", text[3:6])
        reply = routes.message(stream, max_tokens=4, stop_sequences=["zz"])
        assert (reply.stop_reason, reply.stop_sequence) == ("max_tokens", None)

    def test_a_prefill_is_continued(self, routes, text, stream):
        blocks = [{"type": "text", "text": part} for part in (text[:2], text[2:5])]
        for prefill in (text[:5], blocks):
            messages = [*QUESTION, {"role": "assistant", "content": prefill}]
            reply = routes.message(stream, max_tokens=12, messages=messages)
            assert reply.content[0].text == text[5:17]

    def test_count_tokens_agrees_with_the_usage(self, routes, stream):
        fields = {
            "system": [
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
            ],
            "messages": [*QUESTION, {"role": "assistant", "content": "d"}],
        }
        count = routes.anthropic.messages.count_tokens(model=MODEL, **fields).input_tokens
        assert count == len("<|system|>Be brief.") + 1 + 5 + 1
        for tokens in (0, 3):
            usage = routes.message(stream, max_tokens=tokens, **fields).usage
            assert (usage.input_tokens, usage.output_tokens) == (count, tokens)


class TestOpenAI:
    def test_a_null_is_the_default(self, routes, text):
        client = routes.openai
        nulls = dict.fromkeys(["n", "stream", "top_p", "presence_penalty", "frequency_penalty"])
        nulls |= {"model": MODEL, "temperature": 0, "logprobs": None, "max_tokens": None}
        reply = client.completions.create(prompt=PROMPT, echo=None, **nulls)
        assert reply.choices[0].text == text[:16]
        reply = client.chat.completions.create(messages=QUESTION, max_completion_tokens=4, **nulls)
        assert reply.choices[0].message.content == text[:4]
        options = {"temperature": 0, "max_output_tokens": 4, "service_tier": None}
        assert client.responses.create(model=MODEL, input="hi", **options).output_text == text[:4]

    @streamed_or_whole
    @pytest.mark.parametrize(("tokens", "top"), [(0, 0), (0, 2), (3, 0), (3, 2)])
    def test_echo_scores_a_batch_of_token_prompts(self, routes, reference, stream, tokens, top):
        prompts = [[50, 70, 71], [60, 61, 72, 73, 70]]
        options = {"max_tokens": tokens, "logprobs": top, "stream": stream, "temperature": 0}
        reply = routes.openai.completions.create(model=MODEL, prompt=prompts, echo=True, **options)
        choices = [each for chunk in (reply if stream else [reply]) for each in chunk.choices]
        for index, prompt in enumerate(prompts):
            own = [choice for choice in choices if choice.index == index]
            ids = reference.tokenizer.encode("".join(choice.text for choice in own))
            assert (ids[: len(prompt)], len(ids)) == (prompt, len(prompt) + tokens)
            logprobs = reference.logits(ids[:1], ids[1:]).log_softmax(-1)
            expected = logprobs[torch.arange(len(ids) - 1), ids[1:]].tolist()
            served = [value for choice in own for value in choice.logprobs.token_logprobs]
            assert served == pytest.approx([None, *expected], abs=1e-3)
            tops = [value for choice in own for value in choice.logprobs.top_logprobs]
            assert len(tops) == (len(ids) if top else 0)
            assert own[-1].finish_reason == "length"

    def test_the_accumulator_reads_parallel_samples(self, routes, text):
        options = {"n": 6, "temperature": 0, "stream_options": {"include_usage": True}}
        options |= {"model": MODEL, "messages": QUESTION, "stop": text[3:6]}
        cut, count = stopped(text, text[3:6])
        for _ in range(3):
            with routes.openai.chat.completions.stream(**options) as events:
                reply = events.get_final_completion()
            found = [(c.index, c.message.content, c.finish_reason) for c in reply.choices]
            assert found == [(index, cut, "stop") for index in range(6)]
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 6 * count)


@pytest.mark.full
def test_a_prefill_starts_the_answer_of_a_model_that_thinks(tmp_path, thinking_model):
    flags = ["--drafter", thinking_model[1], "--speculation=on"]
    prefilled = [*QUESTION, {"role": "assistant", "content": "The answer"}]
    with serve(tmp_path, thinking_model[0], *flags) as server:
        for stream in (False, True):
            options = {"max_tokens": 40, "stop_sequences": ["zz"], "messages": prefilled}
            reply = Routes(server).message(stream, **options)
            assert [block.text for block in reply.content] == [ANSWER.removeprefix("The answer")]
            assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)
