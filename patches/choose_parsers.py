"""With no flag SGLang picks no parser, and its `auto` empties the answers of some models."""

from sgl_eagle.patching import InsertBefore, Patch, ReplaceExpression, ReplaceStatement

DETECTION = "srt/parser/template_detection.py"

PATCH = Patch(
    purpose="Choose the reasoning and tool-call parsers from the chat template, unless told `none`",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream's `auto` is opt-in and never renders the template",
    edits=(
        *(
            ReplaceExpression(
                file="srt/server_args.py",
                anchor=f'["auto"] + {choices}',
                code=f'["auto", "none"] + {choices}',
            )
            for choices in ("reasoning_parser_choices", "tool_call_parser_choices")
        ),
        ReplaceStatement(
            file="srt/entrypoints/engine.py",
            anchor="resolve_auto_parsers(server_args)",
            code="""
                from sgl_eagle.runtime.reasoning.defaults import resolve_parsers

                resolve_parsers(server_args)
            """,
        ),
        InsertBefore(
            file=DETECTION,
            scope="resolve_auto_parsers",
            anchor="if chat_template_arg is None: ...",
            code="""
                from sgl_eagle.runtime.reasoning.defaults import correct_parsers, template_in_use

                template = template_in_use(cfg, template)
            """,
        ),
        InsertBefore(
            file=DETECTION,
            scope="resolve_auto_parsers",
            anchor="if detected: ...",
            code="correct_parsers(server_args, tokenizer, ctx, detected)",
        ),
        # SGLang's guesses are no longer the decision, so they leave the log.
        *(
            ReplaceExpression(file=file, scope=scope, anchor=f"logger.{level}", code="logger.debug")
            for file, scope, level in (
                (DETECTION, "_detect_auto_parser", "info"),
                (DETECTION, "_architecture_auto_parsers", "info"),
                (DETECTION, "_log_undetected_parser", "warning"),
            )
        ),
        ReplaceStatement(
            file="srt/parser/template_manager.py",
            scope="TemplateManager.load_chat_template",
            anchor="if parts: ...",
            code='logger.debug("Template features: %s", parts)',
        ),
        # Some tool-call parsers also replace the chat template. A default must not change prompts.
        ReplaceExpression(
            file="srt/entrypoints/openai/serving_chat.py",
            scope="OpenAIServingChat._resolve_chat_encoding_spec",
            anchor="self.tool_call_parser",
            code="self.tokenizer_manager.server_args.tool_call_parser and self.tool_call_parser",
        ),
    ),
)
