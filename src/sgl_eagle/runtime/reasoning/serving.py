"""Reasoning's part in a chat request, from its rendered prompt to its reply."""

import functools
from typing import Any

from sgl_eagle.common.think_tags import CLOSE, HARMONY_PARSER, THINK_PARSERS
from sgl_eagle.runtime.reasoning.harmony import HarmonySplitter
from sgl_eagle.runtime.reasoning.leaks import LeakReporter, LeakWatch
from sgl_eagle.runtime.reasoning.prompts import PromptReader, phase_after
from sgl_eagle.runtime.reasoning.scheduling import OPENING_TAG
from sgl_eagle.runtime.reasoning.splitting import Phase


@functools.cache
def _leak_reporter(manager: Any) -> LeakReporter:
    """The handlers of all APIs in a process share one reporter, so it warns only once."""
    return LeakReporter(manager.metrics_collector.labels if manager.enable_metrics else None)


class ReasoningHooks:
    """The hooks of one of SGLang's chat handlers. A request's state lives on the request."""

    def __init__(self, handler: Any) -> None:
        self._parser = handler.reasoning_parser
        self._detector = handler._reasoning_detector
        self._tokenizer = handler.tokenizer_manager.tokenizer
        suggestion = handler.template_manager.suggested_reasoning_parser
        self._report = functools.partial(
            _leak_reporter(handler.tokenizer_manager).report, self._parser, suggestion
        )
        # With no parser the prompt is still read, to tell when thinking is going unparsed.
        readable = hasattr(self._tokenizer, "get_added_vocab")
        tagged = readable and (self._parser or suggestion) in THINK_PARSERS
        self._reader = PromptReader(self._tokenizer) if tagged else None
        self._tags_are_special = self._parser == HARMONY_PARSER or (
            tagged and self._parser and CLOSE not in self._round_trip(CLOSE)
        )

    def _round_trip(self, text: str) -> str:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def read_prompt(self, request: Any, rendered: Any, guess: bool) -> bool:
        """Note where the output starts. Returns whether a grammar must wait for thinking to end.

        `guess` is SGLang's answer, from the request's switches.
        """
        if self._tags_are_special:
            request.skip_special_tokens = False
        # SGLang records the prefix only if it put one in the prompt.
        prefix = request._continuation_prefix or ""
        if self._parser == HARMONY_PARSER:
            phase = HarmonySplitter(prefix).phase
        elif self._reader is not None:
            prompt = rendered.prompt_ids or self._tokenizer.encode(rendered.prompt)
            tool_call = getattr(self._detector, "tool_start_token", None)
            phase = phase_after(self._reader.last_turn(prompt, prefix), prefix, tool_call)
        else:
            return guess
        request._reasoning_phase = phase
        return guess if phase is Phase.UNDECIDED or not self._parser else phase.in_block

    def tell_scheduler(self, request: Any, sampling_params: dict[str, Any]) -> None:
        """Mark a request whose model may choose to think, which `require_reasoning` cannot say."""
        if self._parser and request._reasoning_phase is Phase.UNDECIDED:
            custom_params = sampling_params.get("custom_params") or {}
            tag = self._detector.think_start_token
            sampling_params["custom_params"] = {**custom_params, OPENING_TAG: tag}

    def watch(self, request: Any, index: int, reasoning: str | None, content: str | None) -> None:
        """Look for a leak in one choice's reply, or in the next piece of it."""
        if not getattr(request, "separate_reasoning", True):
            return
        if self._parser == "minimax-append-think":  # It keeps thinking in `content` on purpose.
            return
        watches = request._leak_watches
        if index not in watches:
            phase = request._reasoning_phase
            unparsed = not self._parser and phase is not None and phase.in_block
            watches[index] = LeakWatch(self._report, unparsed)
        watches[index].feed(reasoning, content)
