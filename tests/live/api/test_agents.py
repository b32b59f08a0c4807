"""The default model, which has no tool parser, through the official SDKs with speculation on."""

import re
from pathlib import Path

import jsonschema
import pytest

from support.apis import APIS, Chat, Turn
from support.servers import serve

MANUAL = (Path(__file__).parents[3] / "docs/agents.md").read_text()
EXAMPLES = dict(
    re.findall(r"^## ([^\n]+)\n\n```python\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE)
)
PRINTS = {
    "Anthropic Messages": "Paris",
    "Responses": "Paris",
    "Tools": r"get_weather \{'city': 'Paris'\}\n\w+",
    "Structured output": r"country='.+' city='Paris'",
}
QUESTION = "What is the weather in Paris?"
# Two ways of referring that are common in MCP servers' schemas.
TOOLS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/definitions/Choice"}},
        "required": ["city"],
        "definitions": {"Choice": {"enum": ["Paris"]}},
    },
    "clock": {
        "type": "object",
        "properties": {"from": {"enum": ["UTC"]}, "to": {"$ref": "#/properties/from"}},
        "required": ["to"],
    },
}
EVERY_WAY = pytest.mark.parametrize(
    ("api", "stream"), [(api, stream) for api in APIS for stream in (False, True)]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), "--speculation=on", "--enable-metrics") as server:
        yield server


def assert_valid_calls(turn):
    assert turn.calls and not turn.text and not turn.cut_short
    for name, arguments in turn.calls:
        jsonschema.validate(arguments, TOOLS[name])


def test_every_example_is_run():
    assert EXAMPLES.keys() == PRINTS.keys() and len(EXAMPLES) == MANUAL.count("```python")


@pytest.mark.parametrize("section", PRINTS)
def test_the_manuals_example(server, section, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(EXAMPLES[section].replace("http://127.0.0.1:30000", server.url), {})
    assert re.search(PRINTS[section], capsys.readouterr().out)


@EVERY_WAY
def test_a_required_call_and_its_result(server, api, stream):
    talk = api(server, stream, QUESTION, TOOLS)
    assert_valid_calls(talk.ask("required", parallel=False))
    talk.send_results("Sunny.")
    answer = talk.ask("auto", tokens=4)
    assert answer.text and not answer.calls
    assert server.log.count("The chat template ignores `tools`") == 1
    assert server.metric("sgl_eagle:accepted_drafts_total") > 0


@pytest.mark.full
@EVERY_WAY
def test_a_named_tool_is_called_once_or_reported_as_cut_short(server, api, stream):
    talk = api(server, stream, QUESTION, TOOLS)
    assert talk.ask("weather") == Turn("", [("weather", {"city": "Paris"})])
    assert talk.ask("weather", tokens=18) == Turn("", [("weather", None)], cut_short=True)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.full), True])
def test_each_of_several_choices_makes_its_call(server, stream):
    choices = Chat(server, stream, QUESTION, TOOLS).choices("weather", n=3)
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert [Chat.turn(each) for each in choices] == [Turn("", [("weather", {"city": "Paris"})])] * 3
