"""Each record form, and the chat request that it gives."""

import json
import random

import pytest

from sgl_eagle.client.prompts import read_conversations, read_prompts
from sgl_eagle.common.errors import SglEagleError
from support.prompt_files import (
    FUNCTION,
    SAMPLES,
    SCHEMA,
    TOOL,
    assistant,
    bodies,
    call,
    result,
    save,
    system,
    user,
)

ASK, ANSWER, ZONE = user("Why?"), assistant("Because."), {"zone": "UTC"}


@pytest.fixture
def read(tmp_path):
    """The body of one record's prompt, or of its whole conversation."""

    def one(record, column=None, **how):
        (body,) = bodies(save(tmp_path / "p.jsonl", [record]), column, **how)
        return body

    return one


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("system-column.jsonl", [[system("Answer in French."), user("What is a comet?")]]),
        ("stray-record.jsonl", [[user("Name a river.")], [user("Name a lake.")]]),
        ("alpaca.jsonl", [[user("Translate to German.\nGood morning")]]),
        ("question.jsonl", [[user("What is 2+2?")]]),
        ("table.csv", [[user("Name a moon, please.")]]),
        ("braces.txt", [[user('{"a": 1} is this valid JSON?')], [user("Name a star.")]]),
    ],
)
def test_the_sample_files_give_their_prompts(name, prompts):
    assert bodies(SAMPLES / name) == [{"messages": messages} for messages in prompts]


@pytest.mark.parametrize("name", ["tool-last.jsonl", "tool-turns.jsonl"])
def test_a_logged_request_with_tools_is_sent_as_it_is(name):
    assert bodies(SAMPLES / name) == [json.loads((SAMPLES / name).read_text())]


def chat_record(rounds):
    messages = [system("Be brief.")]
    for question, thought, ids, answer in rounds:
        messages.append(user(question))
        if ids:
            messages.append(
                assistant(None, reasoning_content=thought, tool_calls=[*map(call, ids)])
            )
            messages += [result(each, f"at {each}") for each in ids]
        messages.append(assistant(answer))
    return {"messages": messages, "tools": [TOOL]}


def responses_record(rounds):
    items = []
    for question, thought, ids, answer in rounds:
        items.append(user([{"type": "input_text", "text": question}]))
        if ids:
            items.append(
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
            )
        for each in ids:
            items.append(
                {"type": "function_call", "id": "fc", "call_id": each, **call("")["function"]}
            )
        items += [{"type": "function_call_output", "call_id": n, "output": f"at {n}"} for n in ids]
        items.append(assistant([{"type": "output_text", "text": answer}], type="message"))
    body = {
        "instructions": "Be brief.",
        "input": items,
        "tools": [{"type": "function", **FUNCTION}],
    }
    return {"custom_id": "1", "url": "/v1/responses", "body": body}


def anthropic_record(rounds):
    messages = []
    for question, thought, ids, answer in rounds:
        messages.append(user(question))
        if ids:
            uses = [{"type": "tool_use", "id": n, "name": "clock", "input": ZONE} for n in ids]
            messages.append(assistant([{"type": "thinking", "thinking": thought}, *uses]))
            results = [{"type": "tool_result", "tool_use_id": n, "content": f"at {n}"} for n in ids]
            messages.append(user(results))
        messages.append(assistant([{"type": "text", "text": answer}]))
    blocks = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    tool = {"name": "clock", "description": "The time.", "input_schema": SCHEMA}
    return {"system": blocks, "messages": messages, "tools": [tool], "max_tokens": 9}


def llama_factory_record(rounds):
    turns = []
    for question, thought, ids, answer in rounds:
        turns.append(("human", question))
        if ids:
            calls = json.dumps([{"name": "clock", "arguments": ZONE}] * len(ids))
            turns.append(("function_call", f"<think>\n{thought}\n</think>\n\n{calls}"))
        turns += [*(("observation", f"at {each}") for each in ids), ("gpt", answer)]
    conversations = [{"from": speaker, "value": text} for speaker, text in turns]
    return {"conversations": conversations, "system": "Be brief.", "tools": json.dumps([FUNCTION])}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("form", "name"),
    [
        *((chat_record, name) for name in ("p.jsonl", "p.csv", "p.parquet")),
        *((llama_factory_record, name) for name in ("p.json.gz", "p.tsv", "p.parquet")),
        (responses_record, "p.jsonl"),
        (anthropic_record, "p.jsonl"),
    ],
)
def test_an_agents_session_is_the_same_in_every_form(tmp_path, form, name, seed):
    rng, ids = random.Random(seed), (f"call{n:05}" for n in range(1, 99))

    def text():
        return "<" + "".join(rng.choices('ab ,;"\n\t{é中', k=8)) + ">"

    calls = [rng.randint(1, 3), *rng.choices(range(3), k=rng.randrange(3))]
    rounds = [(text(), text(), [next(ids) for _ in range(n)], text()) for n in calls]
    path, whole = save(tmp_path / name, [form(rounds)]), chat_record(rounds)
    assert bodies(path, read=read_conversations) == [whole]
    assert bodies(path) == [whole | {"messages": whole["messages"][:-1]}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, ANSWER]},
        {"request": {"body": {"messages": [ASK, ANSWER]}}, "params": {"temperature": 1}},
        {"prompt": "Why?", "completion": "Because.", "label": True},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": "Why?", "chosen": "Because.", "rejected": "No."},
        {"prompt": [ASK], "chosen": [ANSWER], "rejected": [assistant("No.")]},
        {"prompt": "Why?", "chosen": [ASK, ANSWER], "rejected": [ASK, assistant("No.")]},
        {"chosen": [ASK, ANSWER], "rejected": [ASK, assistant("No.")]},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "Because."}},
        {"instruction": "Why?", "input": "", "output": "Because.", "history": [], "system": None},
        {"question": "Why?", "answer": "Because.", "system": float("nan"), "tools": "[]"},
        {"input": "Why?", "output": "Because."},
    ],
)
def test_a_logged_reply_belongs_to_the_conversation_and_not_to_the_prompt(read, record, capsys):
    assert read(record) == {"messages": [ASK]}
    assert read(record, read=read_conversations) == {"messages": [ASK, ANSWER]}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (
            {
                "instruction": "Add.",
                "input": "1 2",
                "system": "S",
                "history": [["Why?", "Because."]],
            },
            [system("S"), ASK, ANSWER, user("Add.\n1 2")],
        ),
        (
            {"question": "Who?", "context": "Ada.", "system_prompt": "S"},
            [system("S"), user("Who?\nAda.")],
        ),
        ({"system": "S", "messages": [system("S"), ASK]}, [system("S"), ASK]),
        ({"system": "S", "messages": [system("T"), ASK]}, [system("S\nT"), ASK]),
        ({"messages": [ASK, system("Late."), ANSWER]}, [ASK, system("Late.")]),
        ({"messages": [ASK | {"name": "ada", "weight": 0}]}, [ASK | {"name": "ada"}]),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, [user("The sky is")]),
        ({"turns": [{"content": "Why?"}]}, [ASK]),
        ({"messages": [{"role": " User ", "content": " Why? "}]}, [user(" Why? ")]),
        ({"custom_id": "1", "params": {"system": "S", "messages": [ASK]}}, [system("S"), ASK]),
        ({"input": {"messages": [ASK]}, "preferred_output": [ANSWER]}, [ASK]),
        ({"messages": [ASK, assistant([{"type": "image"}])]}, [ASK]),
        (
            {
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "thinking": "Hm.",
                        "tool_calls": [{"function": {"name": "clock", "arguments": ZONE}}],
                    },
                    {"role": "tool", "name": "clock", "content": {"hour": 9}},
                ]
            },
            [
                ASK,
                assistant(None, reasoning_content="Hm.", tool_calls=[call("call00001")]),
                result("call00001", '{"hour": 9}') | {"name": "clock"},
            ],
        ),
        (
            {
                "messages": [
                    ASK,
                    assistant("So.", function_call=call("")["function"]),
                    {"role": "function", "content": "9"},
                ]
            },
            [ASK, assistant("So.", tool_calls=[call("call00001")]), result("call00001", "9")],
        ),
        (
            {
                "messages": [
                    ASK,
                    assistant(None, tool_calls=[call("c")]),
                    user(
                        [
                            {"type": "tool_result", "tool_use_id": "c"},
                            {"type": "text", "text": "Go on."},
                        ]
                    ),
                ]
            },
            [ASK, assistant(None, tool_calls=[call("c")]), result("c", ""), user("Go on.")],
        ),
    ],
)
def test_each_field_of_a_form_has_its_place(read, record, messages):
    assert read(record) == {"messages": messages}


NAMED = {"type": "function", "function": {"name": "clock"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}
FLAT_FORMAT = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"temperature": 1, "stop": ["a"], "reasoning": "A column of text."}, {}),
        ({"tool_choice": NAMED, "response_format": FORMAT, "reasoning_effort": "low"}, None),
        ({"parallel_tool_calls": False, "chat_template_kwargs": {"thinking": False}}, None),
        ({"extra_body": {"regex": "a+"}}, {"regex": "a+"}),
        ({"function_call": {"name": "clock"}}, {"tool_choice": NAMED}),
        (
            {"tool_choice": {"type": "function", "name": "clock"}, "text": {"format": FLAT_FORMAT}},
            {"tool_choice": NAMED, "response_format": FORMAT},
        ),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"output_config": {"effort": "low", "format": FLAT_FORMAT}},
            {"reasoning_effort": "low", "response_format": FORMAT},
        ),
        (
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"thinking": False, "enable_thinking": False}},
        ),
    ],
)
def test_the_fields_that_shape_a_prompt_go_with_it(read, given, sent):
    body = read({"messages": [ASK], "functions": [FUNCTION], **given})
    assert body == {"messages": [ASK], "tools": [TOOL], **(given if sent is None else sent)}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [user([{"type": "image_url"}])]}, "type 'image_url', which is not text"),
        ({"input": [user([{"type": "input_audio"}])]}, "'input_audio'"),
        (
            {"messages": [user([{"type": "tool_result", "content": [{"type": "image"}]}])]},
            "'image'",
        ),
        ({"instruction": "<image>Who?", "images": ["a.png"]}, '"images"'),
        ({"messages": [ASK, assistant(None, audio={"id": "a"}), ASK]}, '"audio"'),
        ({"input": "Why?", "previous_response_id": "r"}, '"previous_response_id" refers to'),
        ({"input": "Why?", "conversation": "c"}, '"conversation" refers to'),
        ({"input": "Why?", "prompt": {"id": "p"}}, '"prompt" refers to'),
        ({"input": [{"type": "item_reference", "id": "i"}, ASK]}, "item_reference"),
        ({"input": "Why?", "tools": [{"type": "web_search"}]}, "tool of type 'web_search'"),
        ({"input": "Why?", "tools": [TOOL], "tool_choice": {"type": "mcp"}}, "a tool choice"),
        ({"prompt": "Why?", "tools": "clock"}, "a list of tools as JSON"),
        ({"prompt": "[{'role': 'user', 'content': 'Why?'}]"}, "a list of messages as JSON"),
        ({"custom_id": "1", "url": "/v1/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
        ({"custom_id": "1", "params": {"messages": [ASK, ANSWER]}}, "prefilled"),
        ({"messages": [ASK, ANSWER], "continue_final_message": True}, "prefilled"),
        ({"conversations": [ANSWER]}, "no message from the user"),
        ({"text": "Why?"}, "found only 'text'. Name its column or field with --prompt-column"),
    ],
)
def test_a_record_that_cannot_be_sent_as_logged_is_not_sent(read, record, cause):
    with pytest.raises(SglEagleError, match="line 1: ") as error:
        read(record)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("record", "part"),
    [
        ({"turns": ["Why?", "And?"]}, "the turns after the user's first"),
        ({"conversations": [ASK, ANSWER, user("And?")]}, "the turns after the user's first"),
        ({"question": "Why?", "choices": ["a", "b"]}, 'the field "choices"'),
        ({"prompt": "Why?", "instruction": "Rhyme."}, 'the field "instruction"'),
        ({"messages": [ASK], "documents": [{"text": "a"}]}, 'the field "documents"'),
        ({"input": [ASK, {"type": "reasoning", "encrypted_content": "x"}, ASK]}, "encrypted"),
        ({"messages": [ASK, assistant([{"type": "redacted_thinking"}]), ASK]}, "encrypted"),
        ({"messages": [ASK, user([{"type": "tool_result", "is_error": True}])]}, "the is_error"),
    ],
)
def test_a_part_that_no_request_has_a_place_for_is_named(read, capsys, record, part):
    assert read(record)["messages"][0] == ASK
    assert f"are not sent:\n  line 1: {part}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv", "p.parquet"])
@pytest.mark.parametrize("cell", ["Why?", [ASK, ANSWER]])
def test_any_column_may_hold_the_prompt(tmp_path, name, cell):
    path = save(tmp_path / name, [{"prompt": "No.", "My Text": cell, "system": "S"}])
    assert bodies(path, "My Text") == [{"messages": [system("S"), ASK]}]
    with pytest.raises(SglEagleError, match=r"expected the prompt in txt, found only .*system"):
        bodies(path, "txt")


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv"])
def test_a_column_may_hold_a_whole_request(tmp_path, name):
    request = {"messages": [ASK], "tools": [TOOL]}
    assert bodies(save(tmp_path / name, [{"payload": request}]), "payload") == [request]


def mutated(value, rng):
    if rng.random() < 0.04:
        return rng.choice([None, 5, True, "", "[", "user", [], [5], [[]], {}, {"type": []}, [{}]])
    if isinstance(value, dict):
        return {key: mutated(each, rng) for key, each in value.items() if rng.random() > 0.02}
    return [mutated(each, rng) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("read", [read_prompts, read_conversations])
def test_a_damaged_record_is_skipped_or_still_a_chat_request(tmp_path, read):
    rng, rounds = random.Random(0), [("a", "b", ["c", "d"], "e"), ("f", "", [], "g")]
    whole = [
        form(rounds)
        for form in (chat_record, responses_record, anthropic_record, llama_factory_record)
    ]
    whole += [{"prompt": [ASK], "completion": [ANSWER]}, {"chosen": [ASK], "rejected": [ASK]}]
    whole += [{"instruction": "a", "input": "b", "history": [["c", "d"]]}, {"turns": ["a"]}]
    records = [mutated(record, rng) for record in whole * 150]
    found = bodies(save(tmp_path / "p.jsonl", [*["Why?"] * len(records), *records]), read=read)
    assert len(found) > 1.3 * len(records)
    for body in found:
        assert any(message["role"] == "user" for message in body["messages"])
        for message in body["messages"]:
            assert isinstance(message["content"], str) or message["role"] == "assistant"
