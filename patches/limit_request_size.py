"""SGLang reads any body and tokenizes any text, at 150 bytes of memory a byte, and then refuses."""

from sgl_eagle.patching import (
    Append,
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
)

FIELDS = "srt/arg_groups/fields/serving.py"
HTTP = "srt/entrypoints/http_server.py"
MANAGER = "srt/managers/tokenizer_manager.py"
CHAT = "srt/entrypoints/openai/serving_chat.py"

PATCH = Patch(
    purpose="Add --max-request-mib, and refuse a text far beyond the context before tokenizing it",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(file=FIELDS, code="from sgl_eagle.runtime import flags"),
        Append(file=FIELDS, scope="Serving", code="max_request_mib: flags.RequestSizeFlag = None"),
        InsertBefore(
            file=HTTP,
            anchor="class ORJSONRoute: ...",
            code="from sgl_eagle.runtime.api.size_limits import limited_receive",
        ),
        ReplaceExpression(
            file=HTTP,
            scope="ORJSONRoute",
            anchor="request.receive",
            code="limited_receive(request, _global_state.tokenizer_manager)",
        ),
        Append(
            file=MANAGER,
            scope="TokenizerManager.init_tokenizer_and_processor",
            code="""
                from sgl_eagle.runtime.api.size_limits import TextLimit

                self.text_limit = TextLimit(self)
            """,
        ),
        Prepend(
            file=MANAGER,
            scope="TokenizerManager._tokenize_one_request",
            code="self.text_limit.check_request(obj)",
        ),
        Prepend(
            file=MANAGER,
            scope="TokenizerManager._batch_tokenize_and_process",
            code="self.text_limit.check_request(obj)",
        ),
        InsertBefore(
            file=MANAGER,
            anchor="sampling_params.normalize(self.tokenizer)",
            code="self.text_limit.check(sampling_params.stop_strs)",
        ),
        InsertBefore(
            file=CHAT,
            anchor="prompt_ids = parallel_prompt_encode(...)",
            code="self.tokenizer_manager.text_limit.check(rendered_prompt)",
        ),
        InsertBefore(
            file=CHAT,
            anchor="prompt_ids = encode_prompt_segments(...)",
            code='self.tokenizer_manager.text_limit.check("".join(segments))',
        ),
        ReplaceExpression(
            file=CHAT,
            anchor="self.tokenizer_manager.tokenizer.encode",
            code="self.tokenizer_manager.text_limit.encode",
            count=5,
        ),
        ReplaceExpression(
            file="srt/entrypoints/openai/serving_tokenize.py",
            anchor="tokenizer.encode",
            code="self.tokenizer_manager.text_limit.encode",
            count=2,
        ),
        ReplaceExpression(
            file="srt/managers/tokenizer_manager_score_mixin.py",
            anchor="self.tokenizer.encode",
            code="self.text_limit.encode",
            count=4,
        ),
    ),
)
