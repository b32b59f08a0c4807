"""One conversation with tools through each official SDK, whole or through its accumulator."""

import json
from typing import NamedTuple

from openai.lib.streaming.chat import ChatCompletionStreamState

from support.sdks import sdk_clients


class Turn(NamedTuple):
    text: str
    calls: list  # of (name, arguments)
    cut_short: bool = False


def _arguments(text, cut_short):
    return None if cut_short else json.loads(text)


class Api:
    """`tools` maps names to schemas, and `choice` is auto, required or a tool's name."""

    def __init__(self, server, stream, question, tools, strict=False):
        self.stream, self.tools, self.strict = stream, tools, strict
        self.history = [{"role": "user", "content": question}]
        self.openai, self.anthropic = sdk_clients(server)
        self.model = self.openai.models.list().data[0].id

    def functions(self):
        return [
            {"name": name, "parameters": schema, "strict": self.strict}
            for name, schema in self.tools.items()
        ]


class Chat(Api):
    def choices(self, choice, parallel=True, schema=None, tokens=64, **fields):
        named = {"type": "function", "function": {"name": choice}}
        if schema:
            described = {"name": "answer", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        reply = self.openai.chat.completions.create(
            model=self.model,
            messages=self.history,
            tools=[{"type": "function", "function": each} for each in self.functions()],
            tool_choice=named if choice in self.tools else choice,
            parallel_tool_calls=parallel,
            max_tokens=tokens,
            stream=self.stream,
            **{"temperature": 0} | fields,
        )
        if self.stream:
            accumulator = ChatCompletionStreamState()
            for chunk in reply:
                accumulator.handle_chunk(chunk)
            reply = accumulator.current_completion_snapshot
        return reply.choices

    @staticmethod
    def turn(choice):
        calls, cut_short = choice.message.tool_calls or [], choice.finish_reason == "length"
        assert cut_short or choice.finish_reason == ("tool_calls" if calls else "stop")
        assert len({call.id for call in calls}) == len(calls)
        read = [(c.function.name, _arguments(c.function.arguments, cut_short)) for c in calls]
        return Turn(choice.message.content or "", read, cut_short)

    def ask(self, choice, **options):
        (self.last,) = self.choices(choice, **options)
        return self.turn(self.last)

    def send_results(self, text):
        self.history.append(self.last.message)
        for call in self.last.message.tool_calls:
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": text})


class Responses(Api):
    def ask(self, choice, parallel=True, schema=None, tokens=64, **fields):
        if schema:
            fields["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        fields |= {
            "model": self.model,
            "input": self.history,
            "tools": [{"type": "function", **each} for each in self.functions()],
            "tool_choice": {"type": "function", "name": choice} if choice in self.tools else choice,
            "parallel_tool_calls": parallel,
            "max_output_tokens": tokens,
            "temperature": 0,
        }
        if self.stream:
            with self.openai.responses.stream(**fields) as events:
                self.last = list(events)[-1].response
        else:
            self.last = self.openai.responses.create(**fields)
        cut_short = self.last.status == "incomplete"
        calls = [(call.name, _arguments(call.arguments, cut_short)) for call in self._calls()]
        return Turn(self.last.output_text, calls, cut_short)

    def _calls(self):
        return [item for item in self.last.output if item.type == "function_call"]

    def send_results(self, text):
        self.history += self.last.output
        for call in self._calls():
            result = {"type": "function_call_output", "call_id": call.call_id, "output": text}
            self.history.append(result)


class Messages(Api):
    def ask(self, choice, parallel=True, schema=None, tokens=64, **fields):
        if schema:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        kinds = {"auto": {"type": "auto"}, "required": {"type": "any"}}
        fields |= {
            "model": self.model,
            "messages": self.history,
            "tools": [
                {"name": name, "input_schema": schema, "strict": self.strict}
                for name, schema in self.tools.items()
            ],
            "tool_choice": kinds.get(choice, {"type": "tool", "name": choice})
            | {"disable_parallel_tool_use": not parallel},
            "max_tokens": tokens,
            "extra_body": {"temperature": 0},
        }
        if self.stream:
            with self.anthropic.messages.stream(**fields) as events:
                self.last = events.get_final_message()
        else:
            self.last = self.anthropic.messages.create(**fields)
        cut_short = self.last.stop_reason == "max_tokens"
        calls = [(call.name, None if cut_short else call.input) for call in self._calls()]
        assert cut_short or self.last.stop_reason == ("tool_use" if calls else "end_turn")
        text = "".join(block.text for block in self.last.content if block.type == "text")
        return Turn(text, calls, cut_short)

    def _calls(self):
        return [block for block in self.last.content if block.type == "tool_use"]

    def send_results(self, text):
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text}
            for call in self._calls()
        ]
        self.history.append({"role": "assistant", "content": self.last.content})
        self.history.append({"role": "user", "content": results})


APIS = (Chat, Responses, Messages)
