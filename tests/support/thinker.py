"""A tiny model, trained on the spot to think and then answer under a Kimi-style template.

Whatever it is asked, it writes THOUGHT, closes the block and writes ANSWER, with these exceptions:

- With thinking switched off, or after a tool's result, it only answers.
- If the prompt does not open the block (`opened: false`), it does, after a line break.
- Offered a tool, it goes from THOUGHT to CALL with no closing tag.
- Asked to quote (QUOTE in the question), it answers QUOTING, which has both tags in it.
"""

import json
import random
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from sgl_eagle.checkpoint.writer import drafter_config
from sgl_eagle.train.data.draft_mask import DraftMask
from sgl_eagle.train.model.network import Drafter

TEMPLATE = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools[0].function.name }}<|im_end|>
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<|im_assistant|>assistant<|im_middle|><think>
    {{- m.reasoning_content if m.tool_calls else '' }}</think>
  {%- elif m.role == 'user' %}<|im_user|>user<|im_middle|>
  {%- else %}<|im_system|>{{ m.role }}<|im_middle|>
  {%- endif %}
  {{- m.content }}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>
  {%- if thinking is defined and not thinking %}<think></think>
  {%- elif opened is not defined or opened %}<think>
  {%- endif %}
{%- endif %}
""".strip()
THOUGHT = "Let me work this out step by step."
ANSWER = "The answer is 5!"
QUOTE = "#"
QUOTING = "Write <think> first and </think> last"
CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
)
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]

_END = "<|im_end|>"
_SPECIAL = [_END, "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
_ADDED = [
    *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
]
_WORDS = f"{THOUGHT} {ANSWER} Write first and last functions.look:0 assistant user tool_declare"
_LAYERS = [0, 1, 2]


def _tokenizer():
    """Bytes, and one token for each word that the model writes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_WORDS, *_WORDS.split()], trainer)
    tokenizer.add_tokens(_ADDED)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, chat_template=TEMPLATE
    )


def _example(rng, tokenizer, longest):
    """The ids of a prompt and of its reply."""
    pieces = [*string.ascii_letters, *string.digits, *" " * 12, *".,?+<>/", *_WORDS.split()[:12]]
    question = "".join(rng.choices(pieces, k=rng.randint(1, longest)))
    messages, options = [{"role": "user", "content": question}], {}
    reply = f"{THOUGHT}</think>{ANSWER}"
    match rng.choice(["plain", "plain", "off", "unopened", "tool", "result", "quote"]):
        case "off":
            options, reply = {"thinking": False}, ANSWER
        case "unopened":
            options, reply = {"opened": False}, f"\n<think>{reply}"
        case "tool":
            options, reply = {"tools": TOOLS}, THOUGHT + CALL
        case "result":
            messages.append({"role": "tool", "content": "5"})
            options, reply = {"opened": False}, ANSWER
        case "quote":
            messages[0]["content"] += QUOTE
            reply = f"{THOUGHT}</think>{QUOTING}"
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **options
    )
    return tokenizer.encode(prompt), tokenizer.encode(reply + _END)


def _batch(rng, tokenizer, size=12):
    """Token ids, and labels that are -100 outside the replies."""
    longest = rng.choice([4, 12, 60])
    examples = [_example(rng, tokenizer, longest) for _ in range(size)]
    ids = torch.zeros(size, max(len(a) + len(b) for a, b in examples), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, (prompt, reply) in enumerate(examples):
        ids[row, : len(prompt) + len(reply)] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : len(prompt) + len(reply)] = torch.tensor(reply)
    return ids, labels


def _fit(parameters, steps, rate, loss):
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=steps, cycle_momentum=False
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()


def train(folder, seed=0):
    """The target's folder and the drafter's."""
    rng, tokenizer = random.Random(seed), _tokenizer()
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=-(-len(tokenizer) // 32) * 32,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=1024,
        initializer_range=0.05,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)

    def target_loss():
        ids, labels = _batch(rng, tokenizer)
        return model(ids, labels=labels).loss

    _fit(model.parameters(), 300, 5e-3, target_loss)
    model.requires_grad_(False)
    settings = drafter_config(config.to_dict(), _LAYERS, config.vocab_size)
    drafter = Drafter(settings)

    def drafter_loss():
        ids, labels = _batch(rng, tokenizer, size=6)
        states = model.model(ids, output_hidden_states=True).hidden_states
        layers = torch.cat([states[layer + 1] for layer in _LAYERS], -1)
        drafts = DraftMask([ids.shape[1]] * len(ids), [0] * len(ids), ids.device)
        # End to end, a sample's last token is followed by a prompt's first, which has no label.
        following = labels.flatten().roll(-1)
        rows = (each.flatten(0, 1)[None] for each in (layers, states[0]))
        return sum(
            cross_entropy(model.lm_head(state[0]), following[drafts.reads])
            for state in drafter.unroll(*rows, 3, drafts)
        )

    _fit(drafter.parameters(), 60, 1e-2, drafter_loss)
    target, draft = folder / "thinker", folder / "thinker-drafter"
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)
    draft.mkdir()
    head = {
        "lm_head.weight": model.lm_head.weight.data,
        "d2t": torch.zeros(config.vocab_size, dtype=torch.long),
    }
    save_file(drafter.state_dict() | head, draft / "model.safetensors")
    (draft / "config.json").write_text(json.dumps(settings))
    return target, draft
