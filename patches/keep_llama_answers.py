"""With tools on offer, SGLang's llama3 parser drops an answer that is JSON, and the rest of any
stream from a chunk that starts with a brace."""

from sgl_eagle.patching import Patch, ReplaceStatement

PATCH = Patch(
    purpose="Take Llama 3's JSON for a tool call only when it names a tool",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        ReplaceStatement(
            file="srt/function_call/function_call_parser.py",
            anchor="from sglang.srt.function_call.llama32_detector import Llama32Detector",
            code="from sgl_eagle.runtime.tools.llama import LlamaDetector as Llama32Detector",
        ),
    ),
)
