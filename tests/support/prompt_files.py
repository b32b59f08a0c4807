"""Prompt files for tests, and the pieces of the chat requests that they should give."""

import csv
import gzip
import io
import json
from pathlib import Path

from sgl_eagle.client.prompts import read_prompts

# Both are model-written. Release 0.1.0 made the corpus and the sweep in RELEASED from the prompts
# beside them, against a real server. Never write those again.
SAMPLES = Path(__file__).parents[1] / "samples/prompts"
RELEASED = SAMPLES.with_name("released")

SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
FUNCTION = {"name": "clock", "description": "The time.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}tool {{ t.function.name }}<|end|>{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} in {{ c.function.arguments.zone }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(call_id, arguments='{"zone": "UTC"}'):
    function = {"name": "clock", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def _table(records, delimiter):
    """As spreadsheets hold them: JSON in the cells that are not text."""
    text = io.StringIO()
    names = list({name: None for record in records for name in record})
    table = csv.DictWriter(text, names, delimiter=delimiter)
    table.writeheader()
    for record in records:
        table.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()})
    return text.getvalue()


def save(path, records):
    """The records in the format that the file's name asks for."""
    if ".parquet" in path.suffixes:
        import pyarrow.parquet

        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), buffer)
        data = buffer.getvalue()
    elif ".csv" in path.suffixes or ".tsv" in path.suffixes:
        data = _table(records, "," if ".csv" in path.suffixes else "\t").encode()
    elif ".json" in path.suffixes:
        data = json.dumps(records).encode()
    else:
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def bodies(path, column=None, read=read_prompts):
    return [conversation.body() for conversation in read(path, column)]
