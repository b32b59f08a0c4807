"""One greedy question on any route, whole or streamed, through the official SDKs."""

from typing import NamedTuple

from support.sdks import sdk_clients

MODEL = "tiny"
QUESTION = [{"role": "user", "content": "hi"}]
PROMPT = "<|user|>hi<|end|><|assistant|>"  # QUESTION under tiny.TEMPLATE.
ROUTES = ("generate", "completions", "chat", "responses", "messages")
SAMPLING_ROUTES = ROUTES[:3]  # The others have no `min_tokens`, `stop_regex` or `n`.


class Answer(NamedTuple):
    text: str
    tokens: int


class Routes:
    def __init__(self, server):
        self.server = server
        self.openai, self.anthropic = sdk_clients(server)

    def ask(self, route, stream, tokens, **fields):
        """`fields` have the names of OpenAI's routes."""
        return getattr(self, f"_{route}")(stream, tokens, fields)

    def message(self, stream, **options):
        options = {"messages": QUESTION, "extra_body": {"temperature": 0}, **options}
        if not stream:
            return self.anthropic.messages.create(model=MODEL, **options)
        with self.anthropic.messages.stream(model=MODEL, **options) as events:
            return events.get_final_message()

    def _generate(self, stream, tokens, fields):
        fields["min_new_tokens"] = fields.pop("min_tokens", 0)
        ask = self.server.stream if stream else self.server.generate
        reply = ask(None, tokens, {"text": PROMPT}, **fields)
        reply = list(reply)[-1] if stream else reply
        return Answer(reply["text"], reply["meta_info"]["completion_tokens"])

    def _create(self, resource, stream, tokens, fields, **prompt):
        """The choices and the usage."""
        options = {"stream_options": {"include_usage": True}} if stream else {}
        options |= {"temperature": 0, "max_tokens": tokens, "extra_body": fields}
        reply = resource.create(model=MODEL, stream=stream, **options, **prompt)
        chunks = list(reply) if stream else [reply]
        return [each for chunk in chunks for each in chunk.choices], chunks[-1].usage

    def _completions(self, stream, tokens, fields):
        choices, usage = self._create(
            self.openai.completions, stream, tokens, fields, prompt=PROMPT
        )
        return Answer("".join(choice.text for choice in choices), usage.completion_tokens)

    def _chat(self, stream, tokens, fields):
        chat = self.openai.chat.completions
        choices, usage = self._create(chat, stream, tokens, fields, messages=QUESTION)
        parts = [(choice.delta if stream else choice.message).content or "" for choice in choices]
        return Answer("".join(parts), usage.completion_tokens)

    def _responses(self, stream, tokens, fields):
        options = {"temperature": 0, "max_output_tokens": tokens, "extra_body": fields}
        reply = self.openai.responses.create(model=MODEL, input=QUESTION, stream=stream, **options)
        if not stream:
            return Answer(reply.output_text, reply.usage.output_tokens)
        events = list(reply)
        parts = [event.delta for event in events if event.type == "response.output_text.delta"]
        return Answer("".join(parts), events[-1].response.usage.output_tokens)

    def _messages(self, stream, tokens, fields):
        stop = fields["stop"]
        stops = [stop] if isinstance(stop, str) else stop
        reply = self.message(stream, max_tokens=tokens, stop_sequences=stops)
        return Answer("".join(block.text for block in reply.content), reply.usage.output_tokens)
