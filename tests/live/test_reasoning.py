"""A tiny model that thinks, served with speculation on and no reasoning flag."""

import asyncio
import itertools
import json
import shutil
import sys

import pytest
from transformers import AutoTokenizer

from sgl_eagle.client.http import Client
from sgl_eagle.client.prompts import Conversation
from sgl_eagle.datagen.chat_template import Template
from sgl_eagle.datagen.generation_client import GenerationClient
from sgl_eagle.datagen.settings import GenerateSettings
from support.apis import APIS, Chat, Responses, Turn
from support.forkserver import CPU_ENVIRONMENT
from support.servers import COMMAND, launch, serve, sgl_eagle
from support.templates import TEMPLATES
from support.thinker import ANSWER, CALL, QUOTE, QUOTING, TEMPLATE, THOUGHT, TOOLS

CHAT = "/v1/chat/completions"
LEAKS = "sgl_eagle:reasoning_leaks_total"
QUESTION = {"role": "user", "content": "What is 2 + 3?"}
RESULT = {"role": "tool", "content": "5", "tool_call_id": "functions.look:0"}
LOOK = {"look": {"type": "object"}}
FIVE = {"type": "object", "properties": {"a": {"const": 5}}, "required": ["a"]}
UNOPENED = {"chat_template_kwargs": {"opened": False}}


@pytest.fixture(scope="module")
def model(thinking_model):
    return thinking_model


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model[0])


# These two last for a class, so that one server runs at a time.
@pytest.fixture(scope="class", params=["primary", pytest.param("older", marks=pytest.mark.full)])
def server(request, tmp_path_factory, model):
    flags = ["--drafter", model[1], "--speculation", "on", "--enable-metrics"]
    is_older = request.param == "older"
    command = request.getfixturevalue("older_sglang").command if is_older else COMMAND
    options = {"command": command, "gpus": 0 if is_older else 1}
    with serve(tmp_path_factory.mktemp("server"), model[0], *flags, **options) as server:
        assert server.is_older or not is_older
        yield server


@pytest.fixture(scope="class")
def parserless(tmp_path_factory, model):
    """SGLang's own launcher, which must know `none` and still choose the other parser."""
    tree = sgl_eagle("patch", "apply").stdout.splitlines()[-1]
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model[0]]
    command += ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", model[1]]
    command += ["--reasoning-parser", "none", "--enable-metrics"]
    folder = tmp_path_factory.mktemp("parserless")
    with launch(
        folder, command, env={"PYTHONPATH": tree, **CPU_ENVIRONMENT}, ready="fired up"
    ) as server:
        yield server


@pytest.fixture
def primary(server):
    if server.is_older:
        pytest.skip("SGLang 0.5.23 keeps its own handling of tools")
    return server


def check(server):
    result = sgl_eagle("check", server.url, "--json")
    return result.returncode, json.loads(result.stdout)


def continuing(prefix):
    messages = [QUESTION, {"role": "assistant", "content": prefix}]
    return {"messages": messages, "continue_final_message": True}


def events(server, route, body):
    with server.post(route, body | {"stream": True}, stream=True) as reply:
        assert reply.ok, reply.text
        return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith(b"data: {")]


def chat(server, **fields):
    """The whole message and the usage, once the stream has given the same under both names."""
    body = {"model": "m", "messages": [QUESTION], "temperature": 0, "max_tokens": 60} | fields
    reply = server.post(CHAT, body)
    assert reply.ok, reply.text
    message, usage = reply.json()["choices"][0]["message"], reply.json()["usage"]
    stream = events(server, CHAT, body | {"stream_options": {"include_usage": True}})
    deltas = [choice["delta"] for event in stream for choice in event["choices"]]
    for each in (message, *deltas):
        assert each["reasoning"] == each["reasoning_content"]
    for field in ("reasoning", "content"):
        assert "".join(delta.get(field) or "" for delta in deltas) == (message[field] or "")
    assert stream[-1]["usage"]["reasoning_tokens"] == usage["reasoning_tokens"]
    return message, usage


def respond(server, **fields):
    """The text of each item from /v1/responses, where the stream gives the same."""
    name = server.http.get(f"{server.url}/v1/models").json()["data"][0]["id"]
    body = {"model": name, "input": "Why?", "temperature": 0, "max_output_tokens": 60} | fields
    whole = server.post("/v1/responses", body).json()
    texts = [
        {item["type"]: item["content"][0]["text"] for item in response["output"]}
        for response in (whole, events(server, "/v1/responses", body)[-1]["response"])
    ]
    assert texts[0] == texts[1]
    return texts[0], whole["usage"]["output_tokens_details"]["reasoning_tokens"]


class TestWithNoFlag:
    def test_the_log_gives_the_parsers_and_why(self, server):
        assert "Using --reasoning-parser kimi_k2: the prompt opens a think block" in server.log
        assert "Using --tool-call-parser kimi_k2" in server.log
        for limit in ("regex does not bind the reply", "is counted in reasoning_tokens"):
            assert (limit in server.log) == server.is_older

    def test_the_leak_counter_is_exported_before_any_leak(self, server):
        lines = server.http.get(f"{server.url}/metrics").text.splitlines()
        assert [line.split()[-1] for line in lines if line.startswith(LEAKS)] == ["0.0"]

    def test_check_passes(self, server):
        status, report = check(server)
        assert status == 0
        statuses = {name: each["status"] for name, each in report["checks"].items()}
        # The thinker has learned no JSON, and loses itself in a grammar's white space.
        del statuses["tools"], statuses["schema"]
        assert set(statuses.values()) == {"ok"}
        assert sorted(report["reasoning_fields"]) == ["reasoning", "reasoning_content"]
        assert report["accept_length"] > 1.5

    def test_speculation_puts_the_end_of_the_thinking_and_the_answer_in_one_chunk(self, server):
        chunks = []
        for start in ("", "Let", "Let me"):
            body = {"model": "m"} | continuing(start)
            ids = server.post("/tokenize", body).json()["tokens"]
            texts = [step["text"] for step in server.stream(ids, 60)]
            chunks += [new.removeprefix(old) for old, new in itertools.pairwise(texts)]
        assert any(".</think>The" in chunk for chunk in chunks)
        assert server.metric("sgl_eagle:accepted_drafts_total") > 0

    @pytest.mark.parametrize(
        ("fields", "reasoning", "content", "counted"),
        [
            ({}, THOUGHT, ANSWER, f"{THOUGHT}</think>"),
            ({"stream_reasoning": False}, THOUGHT, ANSWER, f"{THOUGHT}</think>"),
            ({"max_tokens": 3}, "Let me work", "", "Let me work"),
            ({"chat_template_kwargs": {"thinking": False}}, None, ANSWER, ""),
            ({"chat_template_kwargs": {"thinking": 0}}, None, ANSWER, ""),
            ({"chat_template_kwargs": {"thinking": None}}, None, ANSWER, ""),
            (UNOPENED, THOUGHT, ANSWER, f"\n<think>{THOUGHT}</think>"),
            (UNOPENED | {"messages": [QUESTION, RESULT]}, None, ANSWER, ""),
            (continuing("Let me"), THOUGHT[6:], ANSWER, f"{THOUGHT[6:]}</think>"),
            (continuing(f"{THOUGHT}</think>The"), None, ANSWER[3:], ""),
            (
                {"separate_reasoning": False},
                None,
                f"{THOUGHT}</think>{ANSWER}",
                f"{THOUGHT}</think>",
            ),
            (
                {"messages": [{"role": "user", "content": f"Show me{QUOTE}"}]},
                *(THOUGHT, QUOTING, f"{THOUGHT}</think>"),
            ),
        ],
    )
    def test_the_split_and_the_count(self, server, tokenizer, fields, reasoning, content, counted):
        message, usage = chat(server, **fields)
        assert (message["reasoning"], message["content"]) == (reasoning, content)
        assert usage["reasoning_tokens"] == len(tokenizer.encode(counted))
        assert server.metric(LEAKS) == 0

    def test_a_tool_call_ends_the_reasoning_and_is_not_counted_in_it(self, server, tokenizer):
        message, usage = chat(server, tools=TOOLS)
        assert message["reasoning"] == THOUGHT
        assert [call["function"]["name"] for call in message["tool_calls"]] == ["look"]
        assert usage["completion_tokens"] == len(tokenizer.encode(THOUGHT + CALL)) + 1
        counted = usage["completion_tokens"] if server.is_older else len(tokenizer.encode(THOUGHT))
        assert usage["reasoning_tokens"] == counted

    @pytest.mark.parametrize(
        ("fields", "thinks"),
        [
            (UNOPENED | {"messages": [QUESTION, RESULT]}, False),
            ({}, True),
            ({"chat_template_kwargs": {"thinking": 0}}, False),
        ],
    )
    def test_a_grammar_binds_the_answer_with_or_without_thinking(self, server, fields, thinks):
        message, _ = chat(server, regex="The end", **fields)
        unbound = server.is_older and RESULT in fields.get("messages", ())
        assert message["content"] == (ANSWER if unbound else "The end")
        assert message["reasoning"] == (THOUGHT if thinks else None)

    @pytest.mark.parametrize(
        "fields",
        [
            {"reasoning": "r"},
            {"reasoning_content": "r"},
            {"reasoning": "r", "reasoning_content": ""},
            {"reasoning": "", "reasoning_content": "r"},
        ],
    )
    def test_either_name_reaches_the_template(self, server, tokenizer, fields):
        call = {"id": "functions.look:0", "function": {"name": "look", "arguments": "{}"}}
        turn = {"role": "assistant", "content": "a", "tool_calls": [call]} | fields
        messages = [QUESTION, turn, RESULT]
        ids = server.post("/tokenize", {"model": "m", "messages": messages}).json()["tokens"]
        assert "<think>r</think>a" in tokenizer.decode(ids)

    def test_training_data_keeps_the_thinking_that_the_template_drops(
        self, server, model, tokenizer
    ):
        turn = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
        assert THOUGHT not in tokenizer.apply_chat_template([QUESTION, turn], tokenize=False)

        async def sample():
            async with Client(server.url) as client:
                writer = GenerationClient(client, Template(model[0], False), GenerateSettings())
                return await writer.write(0, Conversation([QUESTION]))

        assert f"<think>{THOUGHT}</think>" in tokenizer.decode(asyncio.run(sample()).token_ids)

    def test_a_prompt_given_as_token_ids(self, server, tokenizer):
        text = "<|im_user|>user<|im_middle|>Hi<|im_end|><|im_assistant|>assistant<|im_middle|>"
        message, _ = chat(server, input_ids=tokenizer.encode(f"{text}<think></think>"))
        assert (message["reasoning"], message["content"]) == (None, ANSWER)

    def test_an_aborted_stream_gives_up_what_it_held_back(self, server, tokenizer):
        endless = dict.fromkeys(map(str, tokenizer.encode("</think><|im_end|>")), -100)
        body = {"model": "m", "messages": [QUESTION], "temperature": 0, "logit_bias": endless}
        body |= {"stream": True, "stream_reasoning": False, "rid": "endless"}
        with server.post(CHAT, body, stream=True) as reply:
            server.post("/abort_request", {"rid": "endless"})
            lines = [line for line in reply.iter_lines() if line.startswith(b"data: {")]
        choices = [json.loads(line[6:])["choices"][0] for line in lines]
        assert choices[-1]["finish_reason"] == "abort"
        assert "".join(choice["delta"]["reasoning"] or "" for choice in choices).startswith("Let")

    def test_the_anthropic_api(self, server):
        body = {"model": "m", "messages": [QUESTION], "temperature": 0, "max_tokens": 60}
        thinking, text = server.post("/v1/messages", body).json()["content"]
        assert (thinking["thinking"], text["text"]) == (THOUGHT, ANSWER)

    def test_white_space_after_the_thinking_is_no_answer(self, server):
        switch = {"chat_template_kwargs": {"force_nonempty_content": True}}
        message, _ = chat(server, regex=" ", stream_reasoning=False, **switch)
        assert (message["reasoning"], message["content"]) == (None, THOUGHT)

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("api", APIS)
    def test_a_call_in_the_models_own_format_and_its_result(self, primary, api, stream):
        talk = api(primary, stream, "Why?", LOOK, strict=True)
        for choice, options in [
            ("auto", {"parallel": False}),
            ("auto", {"schema": FIVE}),
            ("required", {}),
            ("look", {}),
        ]:
            assert talk.ask(choice, **options) == Turn("", [("look", {})])
        talk.send_results("5")
        assert talk.ask("look") == Turn("", [("look", {})])
        assert "ignores `tools`" not in primary.log

    @pytest.mark.parametrize("stream", [False, True])
    def test_beside_tools_a_schema_still_binds_the_answer(self, primary, tokenizer, stream):
        spaces = [token for token in range(len(tokenizer)) if tokenizer.decode(token).isspace()]
        bias = dict.fromkeys([*spaces, tokenizer.encode(CALL)[0]], -100)
        bias[tokenizer.convert_tokens_to_ids("</think>")] = 8
        turn = Chat(primary, stream, "Why?", LOOK).ask("auto", schema=FIVE, logit_bias=bias)
        assert (json.loads(turn.text), turn.calls) == ({"a": 5}, [])

    def test_the_responses_api(self, server, tokenizer):
        count = len(tokenizer.encode(f"{THOUGHT}</think>"))
        assert respond(server) == ({"reasoning": THOUGHT, "message": ANSWER}, count)
        assert respond(server, **UNOPENED) == ({"reasoning": THOUGHT, "message": ANSWER}, count + 2)
        assert respond(server, chat_template_kwargs={"thinking": 0}) == ({"message": ANSWER}, 0)


class TestWithTheParserOff:
    def test_only_that_parser_is_off(self, parserless):
        info = parserless.http.get(f"{parserless.url}/model_info").json()
        assert (info["reasoning_parser"], info["tool_call_parser"]) == (None, "kimi_k2")

    def test_check_fails_and_names_the_cause(self, parserless):
        status, report = check(parserless)
        finding = report["checks"]["reasoning"]
        assert (status, finding["status"]) == (1, "fail")
        assert "thinking is in `content`" in finding["detail"]
        assert "--reasoning-parser kimi_k2" in finding["fix"]

    def test_each_leak_is_counted_and_the_first_names_the_flag(self, parserless):
        before = parserless.metric(LEAKS)
        chat(parserless, chat_template_kwargs={"thinking": False})
        chat(parserless, separate_reasoning=False)
        assert parserless.metric(LEAKS) == before
        message, _ = chat(parserless)
        assert (message["reasoning"], message["content"]) == (None, f"{THOUGHT}</think>{ANSWER}")
        chat(parserless, max_tokens=3)
        chat(parserless, **UNOPENED)
        respond(parserless)
        assert (
            parserless.metric(LEAKS) == before + 8
        )  # each of the four is asked whole and streamed
        assert parserless.log.count("Restart with --reasoning-parser kimi_k2.") == 1


@pytest.mark.full
def test_with_special_tags_several_workers_and_incremental_output(tmp_path, model):
    target = shutil.copytree(model[0], tmp_path / "special")
    tokenizer = AutoTokenizer.from_pretrained(target)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(target)
    assert tokenizer.decode(tokenizer.encode("</think>"), skip_special_tokens=True) == ""
    flags = ["--tokenizer-worker-num", 2, "--incremental-streaming-output", "--enable-metrics"]
    with serve(tmp_path, target, "--drafter", model[1], *flags) as server:
        for fields in ({}, UNOPENED):
            message, _ = chat(server, **fields)
            assert (message["reasoning"], message["content"]) == (THOUGHT, ANSWER)


@pytest.mark.full
def test_a_thinking_model_with_no_tool_parser_thinks_and_then_makes_the_forced_call(
    tmp_path, model
):
    template = tmp_path / "toolless.jinja"
    template.write_text(TEMPLATE.replace("if tools", "if false"))
    flags = ["--chat-template", template, "--tool-call-parser", "none", "--speculation", "on"]
    flags += ["--constrained-json-disable-any-whitespace", "--drafter", model[1]]
    with serve(tmp_path, model[0], *flags) as server:
        for api, stream in itertools.product(APIS, (False, True)):
            talk = api(server, stream, "Why?", {"look": FIVE})
            assert talk.ask("look", tokens=99) == Turn("", [("look", {"a": 5})])
            assert THOUGHT in str(talk.last)
        talk = Chat(server, True, "Why?", {"look": FIVE})
        turn = talk.ask("look", tokens=99, extra_body={"separate_reasoning": False})
        assert turn == Turn(f"{THOUGHT}</think>", [("look", {"a": 5})])


@pytest.mark.full
def test_responses_shows_kimi_its_calls_as_chat_does(tmp_path, model):
    template = tmp_path / "kimi.jinja"
    template.write_text(TEMPLATES["Kimi-K2.5"])
    with serve(tmp_path, model[0], "--chat-template", template) as server:
        talk = Responses(server, False, "Why?", LOOK)
        call = {"name": "look", "arguments": "{}"}
        turn = {"role": "assistant", "tool_calls": [{"id": "functions.look:0", "function": call}]}
        _, usage = chat(server, messages=[*talk.history, turn, RESULT], max_tokens=1)
        talk.history += [
            {"type": "function_call", "call_id": f"call_{'7' * 24}", **call},
            {"type": "function_call_output", "call_id": f"call_{'7' * 24}", "output": "5"},
        ]
        talk.ask("auto", tokens=1)
        assert talk.last.usage.input_tokens == usage["prompt_tokens"]


@pytest.mark.full
def test_a_chosen_parser_never_replaces_the_chat_template(tmp_path, tiny_llama):
    """Given by hand, deepseekv32 makes SGLang write the prompts itself."""
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATES["DeepSeek-V3.2, edited"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama[0])
    with serve(tmp_path, tiny_llama[0], "--chat-template", template) as server:
        assert "Using --tool-call-parser deepseekv32" in server.log
        ids = server.post("/tokenize", {"model": "m", "messages": [QUESTION]}).json()["tokens"]
        assert tokenizer.decode(ids) == "<｜User｜>What is 2 + 3?<｜Assistant｜><think></think>"
        message, usage = chat(server)
        assert message["content"] and not message["reasoning"] and not usage["reasoning_tokens"]
