"""results.json: what a sweep was asked to do, where it ran, and every measurement.

It holds raw measurements only, so a later release can draw better conclusions from an old file.
Every later release must read version 1: add fields with defaults, and change none.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from sgl_eagle.client.prompts import open_text
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import check_version

FILE = "results.json"
FORMAT = "sgl-eagle-sweep"
VERSION = 1
_PARTIAL = f".{FILE}.partial"


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Arm(_Record):
    """One way to serve: `serve` with these flags, or a server that runs at `url`."""

    name: str
    flags: list[str] = []
    url: str | None = None


class PromptSet(_Record):
    name: str
    count: int
    digest: str


class ReplaySettings(_Record):
    max_turns: PositiveInt | None


class SweepSettings(_Record):
    model: str | None
    # The first arm is the baseline.
    arms: list[Arm]
    # Flags for every arm's `serve`, with secrets hidden.
    serve_flags: list[str]
    concurrency: list[PositiveInt]
    # One count for each concurrency level.
    repeats: list[PositiveInt]
    requests_per_user: PositiveInt
    max_tokens: PositiveInt
    warmup_tokens: PositiveInt
    temperature: list[NonNegativeFloat]
    top_p: float
    context: list[NonNegativeInt]
    seed: int
    # In a replay, these are the conversations.
    prompts: PromptSet
    replay: ReplaySettings | None = None
    # Requests a second at each level. Empty in a closed loop.
    request_rate: list[PositiveFloat] = []

    @property
    def levels(self) -> list[tuple[int, float, int]]:
        """Each load's concurrency, request rate and repeats. A closed loop has rate 0."""
        rates = self.request_rate or [0] * len(self.concurrency)
        return list(zip(self.concurrency, rates, self.repeats, strict=True))


class Machine(_Record):
    """Where the sweep ran. With --url, that need not be where the servers ran."""

    # "cpu", "gpu", or None for servers that the sweep did not start.
    device: str | None
    cpu: str
    cores: int
    memory_gb: int
    gpus: list[str]
    versions: dict[str, str]
    environment: dict[str, str]
    # Digests of the model and the drafter, where they are local folders.
    weights: dict[str, str]
    # Their commits, where they are on Hugging Face. None in a file that did not record them.
    commits: dict[str, str] | None = None


class Memory(_Record):
    """Summed over a server's processes. RSS counts shared pages once for each, and PSS once."""

    rss_gb: float
    pss_gb: float


class Start(_Record):
    arm: str
    seconds_to_ready: float
    memory_when_ready: Memory
    memory_at_end: Memory | None = None


class SourceDrafts(_Record):
    """The rounds that verified one source's drafts, and the draft tokens in them."""

    rounds: int
    proposed: int
    accepted: int


class CellDrafts(_Record):
    """A cell's speculation. A round is one decode step of one request, drafted or not."""

    rounds: NonNegativeInt
    # Item i counts the rounds that drafted position i + 1, and those that accepted it.
    # Both are empty if the server does not tell.
    proposed_by_position: list[int] = []
    accepted_by_position: list[int] = []
    switches: int | None = None
    # By "drafter" and "copy". An undrafted round is under neither.
    by_source: dict[str, SourceDrafts] = {}


class Point(NamedTuple):
    """A load at which arms are compared."""

    temperature: float
    context: int
    concurrency: int
    request_rate: float = 0


class Cell(_Record):
    """One arm, at one point, once. The lists have an item for each request."""

    arm: str
    group: NonNegativeInt
    temperature: float
    context: int
    concurrency: PositiveInt
    request_rate: NonNegativeFloat = 0
    repeat: int
    started: str
    seconds: PositiveFloat
    prompt_tokens: int
    tokens: list[NonNegativeInt]
    # Times count from when a request was sent, or in an open loop from its scheduled arrival.
    first_token_ms: list[NonNegativeFloat]
    last_token_ms: list[NonNegativeFloat]
    # A digest of the reply. None marks a failed request, which has no tokens.
    outputs: list[str | None]
    errors: dict[str, int] = {}
    drafts: CellDrafts | None = None
    # Only a replay fills these three. None means that the reply did not say.
    prompt_lengths: list[NonNegativeInt] = []
    cached_tokens: list[NonNegativeInt | None] = []
    rounds: list[NonNegativeInt | None] = []
    # Requests of an open loop that arrived before a user was free to send them.
    queued: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        columns: list[list[Any]] = [self.tokens, self.first_token_ms, self.last_token_ms]
        if self.prompt_lengths or self.cached_tokens or self.rounds:
            columns += [self.prompt_lengths, self.cached_tokens, self.rounds]
        if any(len(column) != len(self.outputs) for column in columns):
            raise ValueError("its lists of requests differ in length")
        return self

    @property
    def point(self) -> Point:
        return Point(self.temperature, self.context, self.concurrency, self.request_rate)

    @property
    def failed(self) -> int:
        return self.outputs.count(None)


class ReplayFit(_Record):
    """How the conversations fit the servers. It is found once, so all arms get the same turns."""

    context_length: int | None
    # The turns that fit, by the number of each conversation that was cut short.
    kept_turns: dict[int, NonNegativeInt] = {}
    # What the chat template leaves out, of "tools", "tool calls" and "tool results".
    not_rendered: list[str] = []


class Results(_Record):
    format: str = FORMAT
    version: int = VERSION
    settings: SweepSettings
    machine: Machine
    # Each group has the baseline, and an arm is compared with the baseline of its own group.
    groups: list[list[str]]
    # Whether a group's servers are up together. If not, they run in turn.
    interleaved: bool
    # This ratio sizes the padding for `context`. It is measured once, so all arms get one text.
    characters_per_token: float | None = None
    replay_fit: ReplayFit | None = None
    # What each arm's server says of itself.
    servers: dict[str, dict[str, Any]] = {}
    starts: list[Start] = []
    cells: list[Cell] = []
    # Cells of blocks that a kill or a crash left unfinished. Those blocks are measured again.
    set_aside: list[Cell] = []

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        arms = {arm.name for arm in self.settings.arms}
        if not arms or len(self.settings.repeats) != len(self.settings.concurrency):
            raise ValueError("its settings lack arms or repeats")
        if len(self.settings.request_rate) not in (0, len(self.settings.concurrency)):
            raise ValueError("its settings lack a request rate for some level")
        for cell in self.cells:
            if cell.group >= len(self.groups) or cell.arm not in arms & {*self.groups[cell.group]}:
                raise ValueError(f"a cell's arm {cell.arm!r} is not in group {cell.group}")
        return self

    @property
    def baseline(self) -> str:
        return self.settings.arms[0].name

    @property
    def planned_cells(self) -> int:
        settings = self.settings
        blocks = len(settings.temperature) * len(settings.context) * sum(settings.repeats)
        return blocks * sum(map(len, self.groups))

    def save(self, folder: Path) -> None:
        """Replace the file in one step, so that a kill leaves the old one or the new."""
        fields = []
        for name, value in self.model_dump().items():
            if name in ("starts", "cells", "set_aside") and value:
                rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in value)
                fields.append(f'"{name}": [\n{rows}\n]')
            else:
                fields.append(f'"{name}": {json.dumps(value)}')
        with (folder / _PARTIAL).open("w") as file:
            file.write("{\n" + ",\n".join(fields) + "\n}\n")
            file.flush()
            os.fsync(file.fileno())
        (folder / _PARTIAL).replace(folder / FILE)


def load(folder: Path) -> Results:
    path = folder / FILE
    with open_text(path) as file:
        try:
            data = json.load(file)
        except (json.JSONDecodeError, RecursionError) as error:
            raise SglEagleError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise SglEagleError(f"{path} was not written by `sgl-eagle bench sweep`")
    check_version(data, path, VERSION)
    try:
        return Results.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top"
        raise SglEagleError(f"{path} is damaged at {place}: {first['msg']}") from None


def check_unchanged(found: dict[str, Any], wanted: dict[str, Any], what: str) -> None:
    for name in found | wanted:
        old, new = found.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            check_unchanged(old, new, f"{what} {name}")
        elif old != new:
            raise SglEagleError(
                f"{what} {name} = {json.dumps(old)}, not {json.dumps(new)}. One folder holds one "
                "experiment: go back to that to resume it, or choose another --out."
            )


def check_folder(folder: Path) -> None:
    """A sweep writes only into a new folder, an empty one or a sweep's."""
    if folder.is_file():
        raise SglEagleError(f"--out {folder} is a file, and must be a folder")
    others = (path for path in folder.glob("*") if not path.name.startswith(f".{FILE}"))
    if not os.path.lexists(folder / FILE) and any(others):
        raise SglEagleError(f"{folder} is not empty and holds no sweep. Choose another --out.")


def _without_revisions(flags: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision", "--speculative-draft-model-revision")
    return parser.parse_known_args(flags)[1]


def _check_same_experiment(found: Results, fresh: Results, begun: str) -> None:
    old, new = found.settings.model_dump(), fresh.settings.model_dump()
    if found.machine.commits is not None:
        # The commits say what ran, so a revision may be added to go back to them.
        for settings in (old, new):
            settings["serve_flags"] = _without_revisions(settings["serve_flags"])
    check_unchanged(old, new, begun)
    old, new = (each.machine.model_dump(exclude={"commits"}) for each in (found, fresh))
    check_unchanged(old, new, begun)
    for role, commit in (found.machine.commits or {}).items():
        if (now := (fresh.machine.commits or {}).get(role)) != commit:
            flag = "--revision" if role == "model" else "--speculative-draft-model-revision"
            raise SglEagleError(
                f"{begun} commit {commit} of the {role}, not {now}. One folder holds one "
                f"experiment: pass {flag} {commit} to resume it, or choose another --out."
            )


def begin_or_resume(folder: Path, fresh: Results, *, keep_groups: bool) -> Results:
    """The results to add to. With `keep_groups`, an earlier grouping wins over the fresh one."""
    if (folder / FILE).exists():
        found = load(folder)
        # A run that failed before its first cell does not fix the settings.
        if found.cells or found.set_aside:
            begun = f"{folder} was begun with"
            _check_same_experiment(found, fresh, begun)
            if not keep_groups:
                layout = {"groups", "interleaved"}
                check_unchanged(
                    found.model_dump(include=layout), fresh.model_dump(include=layout), begun
                )
            return found
    fresh.save(folder)
    return fresh
