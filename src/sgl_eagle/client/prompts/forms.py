"""One record of any form, as a Conversation."""

import contextlib
import json
import os
from typing import Any, NamedTuple

from sgl_eagle.client.prompts.conversation import Conversation
from sgl_eagle.client.prompts.messages import Transcript, joined_text, role_of
from sgl_eagle.client.prompts.options import read_options, read_tools
from sgl_eagle.client.prompts.stream import MESSAGE_LIST
from sgl_eagle.client.prompts.values import (
    checked_text,
    decoded,
    filled,
    no_such_field,
    refuse_media,
    unexpected,
)

# The field that holds the prompt names the form. A record with several is of the first one's.
PROMPT_FIELDS = (
    *("messages", "conversations", "conversation", "turns"),
    *("prompt", "instruction", "question", "input", "chosen"),
)
# Batch lines of OpenAI and of Anthropic, request logs, and OpenAI's preference data.
_ENVELOPES = ("body", "params", "request", "input")
_REPLY_FIELDS = ("completion", "chosen", "output", "response", "answer")
_SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
# A prompt may need these, but no form says where they go in it.
_BESIDE_TEXT = ("instruction", "question", "input", "context", "choices", "options")
# These shape a prompt in one engine or at one provider, and no chat server takes them all.
_UNSENT_FIELDS = ("documents", "chat_template", "mcp_servers", "web_search_options")
_CHAT_ROUTES = ("/completions", "/responses", "/messages")


class _Turns(NamedTuple):
    """`reply` is a logged answer in a field of its own. `first`: the prompt is the first turn."""

    turns: list[dict[str, Any]]
    reply: Any = None
    first: bool = False


def _unwrap(record: dict[str, Any], wanted: tuple[str, ...]) -> dict[str, Any] | None:
    """The object that has one of the `wanted` fields: the record, or the request in it."""
    for name in _ENVELOPES:
        inner = record.get(name)
        if isinstance(inner, dict) and (request := _unwrap(inner, wanted)):
            return request
    return record if any(name in record for name in wanted) else None


def _request_in(cell: Any) -> dict[str, Any] | None:
    """The request that a log keeps under a name of its own, as an object or as JSON."""
    with contextlib.suppress(ValueError):
        return _unwrap(decoded(cell, dict, "a request"), PROMPT_FIELDS)
    return None


def _as_turns(value: Any, role: str = "user") -> list[dict[str, Any]]:
    """A list of messages, or a text as one message of `role`."""
    if isinstance(value, str) and not (MESSAGE_LIST.match(value) and value.rstrip().endswith("]")):
        return [{"role": role, "content": value}]
    return _message_list([value] if isinstance(value, dict) else value)


def _message_list(value: Any) -> list[dict[str, Any]]:
    return [decoded(turn, dict, "a message") for turn in decoded(value, list, "a list of messages")]


def _implicit_prompt(request: dict[str, Any]) -> _Turns:
    """TRL's preference pairs with no prompt field: the prompt is the start that the two share."""
    chosen, rejected = request["chosen"], request.get("rejected")
    if isinstance(chosen, str) and not MESSAGE_LIST.match(chosen):
        shared = os.path.commonprefix([chosen, checked_text(rejected)])  # noqa: RUF071
        prompt = shared.rpartition(" ")[0] or shared
        return _Turns(_as_turns(prompt), chosen.removeprefix(prompt))
    turns, others = _message_list(chosen), _message_list(rejected or chosen)
    pairs = enumerate(zip(turns, others, strict=False))
    end = next((at for at, (one, other) in pairs if one != other), len(turns))
    return _Turns(turns[:end], turns[end:])


def _has_user(value: Any) -> bool:
    return isinstance(value, list) and any(role_of(turn) == "user" for turn in _message_list(value))


def _turns(request: dict[str, Any], field: str, left_out: set[str]) -> _Turns:
    value = request[field]
    reply = next((request[n] for n in _REPLY_FIELDS if n in request and n != field), None)
    if field == "messages":
        return _Turns(_message_list(value), request.get("chosen"))
    if field in ("conversations", "conversation"):
        turns = _message_list(value)
        agent = any(role_of(turn) == "tool" for turn in turns)
        return _Turns(turns, request.get("chosen"), first=not agent and "chosen" not in request)
    if field == "turns":
        texts = decoded(value, list, "a list of turns")
        turns = [{"role": "user"} | (t if isinstance(t, dict) else {"content": t}) for t in texts]
        return _Turns(turns, first=True)
    # Some preference sets have the question as the prompt, and its history only in the pair.
    if field == "chosen" or (isinstance(value, str) and _has_user(request.get("chosen"))):
        return _implicit_prompt(request)
    if field in ("instruction", "question"):
        more = [
            request[name] for name in ("input", "context") if isinstance(request.get(name), str)
        ]
        value = joined_text([value, *more]) if more else value
    for name in _BESIDE_TEXT:
        beside = request.get(name)
        if beside and name != field and not (isinstance(beside, str) and beside in value):
            left_out.add(f'the field "{name}"')
    return _Turns(_history(request) + _as_turns(value), reply)


def _history(request: dict[str, Any]) -> list[dict[str, Any]]:
    """LLaMA-Factory's earlier rounds, each a question and its answer."""
    turns = []
    for item in decoded(request.get("history", []), list, "a history"):
        match item:
            case [question, answer]:
                turns += _as_turns(question) + _as_turns(answer, "assistant")
            case _:
                turns.append(decoded(item, dict, "a question and its answer in the history"))
    return turns


def _reply_turns(reply: Any) -> list[dict[str, Any]]:
    """An answer field may instead hold a number, a list of right answers or an API's response."""
    turns = reply if isinstance(reply, list) else [reply]
    if all(isinstance(turn, dict) and role_of(turn) for turn in turns):
        return turns
    return _as_turns(reply, "assistant") if isinstance(reply, str) else []


def _cut(found: _Turns, left_out: set[str]) -> list[dict[str, Any]]:
    """The turns before the reply that the model is to write."""
    roles = list(map(role_of, found.turns))
    end = len(roles)
    if found.first and "user" in roles:
        end = roles.index("user") + 1
        if "user" in roles[end:]:
            left_out.add("the turns after the user's first")
    while end and roles[end - 1] == "assistant":
        end -= 1
    return found.turns[:end]


def _refuse_stored_text(request: dict[str, Any]) -> None:
    """A Responses request can refer to what OpenAI keeps, which the file does not hold."""
    match request:
        case {"previous_response_id": _}:
            name = "previous_response_id"
        case {"conversation": str() | {"id": _}, "input": _}:
            name = "conversation"
        case {"prompt": {"id": _}}:
            name = "prompt"
        case _:
            return
    raise ValueError(f'its "{name}" refers to text that the file does not hold')


def _request(record: Any, column: str | None) -> tuple[dict[str, Any], str]:
    """The filled fields of a record's request, and which of them holds the prompt."""
    wanted = (column,) if column else PROMPT_FIELDS
    if not isinstance(record, dict):
        if column or not isinstance(record, str | list):
            raise unexpected(f'an object with "{column}"' if column else "a prompt", record)
        return {"prompt": record}, "prompt"
    if (request := _unwrap(record, wanted)) is None:
        raise ValueError(no_such_field(wanted, record))
    if column and (inner := _request_in(request[column])):
        request, wanted = inner, PROMPT_FIELDS
    if "custom_id" in record and not str(record.get("url") or "/messages").endswith(_CHAT_ROUTES):
        raise unexpected("a batch request for text", record["url"])
    if isinstance(extra := request.get("extra_body"), dict):  # The OpenAI client's own spelling.
        request = request | extra
    request = filled(request)
    _refuse_stored_text(request)
    refuse_media(request)
    if not (field := next((name for name in wanted if name in request), None)):
        raise ValueError("the prompt is empty")
    return request, field


def _add_system(messages: list[dict[str, Any]], request: dict[str, Any], field: str) -> None:
    """Many templates take one system message, so a field's text joins the one that is there."""
    texts = [joined_text(request[n]) for n in _SYSTEM_FIELDS if n in request and n != field]
    if texts := [text for text in texts if text.strip()]:
        first = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system"}
        texts = list(dict.fromkeys(filter(None, [*texts, first.get("content")])))
        messages.insert(0, first | {"content": "\n".join(texts)})


def _is_prefilled(record: Any, request: dict[str, Any], last: dict[str, Any]) -> bool:
    """Whether the last turn is the start of a reply, and not a logged one."""
    anthropic_batch = isinstance(record, dict) and "custom_id" in record and "params" in record
    continued = anthropic_batch or request.get("continue_final_message") or last.get("prefix")
    return role_of(last) == "assistant" and bool(continued)


def read_record(record: Any, column: str | None, whole: bool, left_out: set[str]) -> Conversation:
    """The `whole` conversation, or its prompt. Raises ValueError if it cannot be sent as logged."""
    if isinstance(record, str) and record.strip() and not column:
        return Conversation([{"role": "user", "content": checked_text(record)}])
    request, field = _request(record, column)
    left_out.update(f'the field "{name}"' for name in _UNSENT_FIELDS if name in request)
    found = _turns(request, field, left_out)
    if found.turns and _is_prefilled(record, request, found.turns[-1]):
        raise ValueError("it ends in a prefilled reply, and only whole replies can be asked for")
    turns = found.turns + _reply_turns(found.reply) if whole else _cut(found, left_out)
    transcript = Transcript(left_out)
    for turn in turns:
        transcript.add(turn)
    messages = transcript.messages
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("the conversation has no message from the user")
    asked = [message for message in messages if message["role"] in ("user", "tool")]
    if asked[-1]["role"] == "user" and not asked[-1]["content"].strip():
        raise ValueError("the prompt is empty")
    _add_system(messages, request, field)
    tools = read_tools(request)
    conversation = Conversation(messages, tools, read_options(request, bool(tools)))
    checked_text(json.dumps(conversation.body(), ensure_ascii=False, allow_nan=False))
    return conversation
