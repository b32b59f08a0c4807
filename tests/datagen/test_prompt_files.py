"""A prompt file's way to the model in `drafter generate`, new or resumed."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from sgl_eagle.cli.main import main
from sgl_eagle.client.prompts import Conversation
from sgl_eagle.datagen.chat_template import Template, UnusablePromptError
from sgl_eagle.datagen.generate import Backlog
from sgl_eagle.datagen.generation_client import GenerationClient
from sgl_eagle.datagen.settings import GenerateSettings
from support.prompt_files import (
    RELEASED,
    SAMPLES,
    TOOL,
    TOOL_TEMPLATE,
    assistant,
    call,
    result,
    save,
    system,
    user,
)
from support.templates import tokenizer_for

MESSAGES = [user("When?"), assistant(None, tool_calls=[call("c")]), result("c", "09:30")]
CHAT = Conversation(MESSAGES, [TOOL], {"chat_template_kwargs": {"tone": "dry", "tag": "own"}})


class TextOnlyServer:
    """Stands in for the client of a server that gives no token ids."""

    url = "http://127.0.0.1"

    def __init__(self, message):
        self.message = message

    async def post(self, route, body):
        self.body = body
        return {"choices": [{"message": self.message, "finish_reason": "stop"}]}


def write(server):
    template = Template(Path("unused"), False, {"tag": "flag"})
    template.tokenizer = tokenizer_for("{{ tone }} {{ tag }} " + TOOL_TEMPLATE)
    sample = asyncio.run(GenerationClient(server, template, GenerateSettings()).write(0, CHAT))
    return template.decode(sample.prompt_ids)


def test_tools_reach_the_request_and_the_stored_prompt():
    server = TextOnlyServer(assistant("Early."))
    assert write(server) == (
        "dry flag tool clock<|end|><|user|>When?<|end|><|assistant|>clock in UTC<|end|>"
        "<|tool|>09:30<|end|><|assistant|>"
    )
    assert (server.body["messages"], server.body["tools"]) == (MESSAGES, [TOOL])
    assert server.body["messages"][1]["tool_calls"] == [call("c")]
    assert server.body["chat_template_kwargs"] == {"tone": "dry", "tag": "flag"}


def test_a_reply_is_not_stored_without_its_tool_call():
    with pytest.raises(UnusablePromptError, match="a parsed tool call"):
        write(TextOnlyServer(assistant("Let me see.", tool_calls=[call("d")])))


def test_skipped_records_are_named_once(tmp_path, capsys):
    jobs = list(Backlog(tmp_path / "c", SAMPLES / "stray-record.jsonl", 9).jobs())
    assert [number for number, _ in jobs] == [0, 1]
    assert capsys.readouterr().err.count("skipped 2 of 4") == 1


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def test_a_released_corpus_goes_on_with_the_prompts_that_it_began_with(released, capsys):
    jobs = Backlog(released / "corpus.jsonl", released / "prompts.jsonl", 9).jobs()
    assert {number: prompt.body() for number, prompt in jobs} == {
        2: {"messages": [user("Name a star.\nOne word.")]},
        3: {"messages": [user("What is in this picture?")]},
        4: {"messages": [system("Rhyme."), user("Name a lake.")]},
        5: {"messages": [user("Name a river.")]},
    }
    assert "an earlier release began this run" in capsys.readouterr().err


def test_a_released_corpus_resumes_even_if_today_refuses_its_file(released):
    prompts = released / "prompts.jsonl"
    records = [json.loads(line) for line in prompts.read_text().splitlines()]
    save(prompts, [record | {"images": ["a.png"]} for record in records])
    assert Backlog(released / "corpus.jsonl", prompts, 9).total == 6


@pytest.mark.parametrize(
    ("flags", "edit", "status"),
    [([], "comet", 0), ([], "star", 1), (["--prompt-column=prompt"], "comet", 1)],
)
def test_only_the_same_prompts_resume_a_released_corpus(released, flags, edit, status):
    prompts = released / "prompts.jsonl"
    prompts.write_text(prompts.read_text().replace("comet", edit))
    same = ["--target=HuggingFaceTB/SmolLM2-135M-Instruct", "--max-tokens=8", "--temperature=0"]
    files = [f"--prompts={prompts}", f"--out={released / 'corpus.jsonl'}"]
    assert main(["drafter", "generate", *same, *files, "--samples=2", *flags]) == status
    assert (released / "corpus.jsonl").read_bytes() == (RELEASED / "corpus.jsonl").read_bytes()
