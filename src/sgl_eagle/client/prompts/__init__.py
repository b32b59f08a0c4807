"""Prompt files, in the forms that docs/prompts.md lists, read as OpenAI chat requests.

A file is read as a stream, so memory does not grow with its size. `reader` takes its records from
`stream` or `tables`, and `forms` makes a `Conversation` of each, with `messages` and `options`.
"""

from sgl_eagle.client.prompts.conversation import Conversation
from sgl_eagle.client.prompts.files import open_text
from sgl_eagle.client.prompts.reader import read_conversations, read_prompts

__all__ = ["Conversation", "open_text", "read_conversations", "read_prompts"]
