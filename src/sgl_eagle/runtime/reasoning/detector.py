"""Our splitters, in the shape of SGLang's detectors."""

from typing import Any

from sglang.srt.parser.reasoning_parser import BaseReasoningFormatDetector, StreamingParseResult

from sgl_eagle.common.think_tags import HARMONY_PARSER, THINK_PARSERS
from sgl_eagle.runtime.reasoning.harmony import HarmonySplitter
from sgl_eagle.runtime.reasoning.splitting import Phase, Splitter, ThinkSplitter

# SGLang gives these two parsers Qwen's tool-call token, which their models never write.
_TOOL_CALLS = {"minimax": "<minimax:tool_call>", "deepseek-v3": "<｜tool▁calls▁begin｜>"}


def replace_detector(parser: str, stock: Any, request: Any) -> Any:
    """The detector to use in place of the one that SGLang built for this parser and request."""
    if parser == HARMONY_PARSER:
        return _HarmonyDetector(stock, HarmonySplitter(stock.previous_content))
    if parser not in THINK_PARSERS:
        return stock
    stock.tool_start_token = _TOOL_CALLS.get(parser, stock.tool_start_token)
    # There is no prompt to read for /separate_reasoning, so SGLang's guess stands there.
    guess = Phase.OPENED if stock.in_reasoning else Phase.UNDECIDED
    phase = getattr(request, "_reasoning_phase", None) or guess
    return SplittingDetector(stock, ThinkSplitter(phase, stock.tool_start_token))


class SplittingDetector(BaseReasoningFormatDetector):
    def __init__(self, stock: Any, splitter: Splitter) -> None:
        # The scheduler and the grammars read the stock detector's tags and switches.
        self.__dict__.update(vars(stock))
        self._stock = stock
        self._splitter = splitter
        self._withheld = ""

    @property
    def in_reasoning(self) -> bool:
        return self._splitter.phase.in_block

    def get_think_end_lookahead_id(self, tokenizer: Any) -> int | None:
        """The token that ends the reasoning without being part of it."""
        if not self.tool_start_token:
            return None
        ids = tokenizer.encode(self.tool_start_token, add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

    def detect_and_parse(self, text: str) -> Any:
        return self._step(text, last=True)

    def parse_streaming_increment(self, new_text: str) -> Any:
        return self._step(new_text, last=False)

    def finish(self) -> Any:
        return self._step("", last=True)

    def _step(self, text: str, last: bool) -> Any:
        reasoning, content = self._splitter.feed(text, last)
        reasoning, self._withheld = self._withheld + reasoning, ""
        if self.in_reasoning and not (last or self.stream_reasoning):
            reasoning, self._withheld = "", reasoning
        return StreamingParseResult(normal_text=content, reasoning_text=reasoning)


class _HarmonyDetector(SplittingDetector):
    def detect_and_parse(self, text: str) -> Any:
        # /separate_reasoning may be given text that was decoded without its special tokens.
        if "<|" not in text and (text.startswith("analysis") or "assistantfinal" in text):
            return self._stock.detect_and_parse(text)
        return super().detect_and_parse(text)
