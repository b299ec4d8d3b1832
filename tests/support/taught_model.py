"""A tiny model that has learnt one conversation by heart, so that it really calls tools."""

import torch
import transformers

from tests.support.tiny_models import SHAPE, save_byte_tokenizer

# This is Qwen3's format in short. Clients spell a tool's schema differently, so it has only names.
TEMPLATE = (
    "<|im_start|>tools\n{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "<|im_end|>{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Every token must be this likely, which no difference in rounding can overturn.
CERTAINTY = 0.7
MAX_STEPS = 500  # It takes about 30.


def save_taught_model(folder, messages, tools):
    """Trains a Llama until it gives each of the assistant's messages after those before it.

    Returns the length of each of those prompts, as transformers renders them.
    """
    save_byte_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    def encode(count, **options):
        return tokenizer.apply_chat_template(messages[:count], tools, **options)["input_ids"]

    tokens = torch.tensor(encode(len(messages)))
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    starts = [len(encode(i, add_generation_prompt=True)) for i in turns]
    ends = [len(encode(i + 1)) for i in turns]
    answered = torch.cat([torch.arange(*span) for span in zip(starts, ends, strict=True)])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            **SHAPE | {"num_hidden_layers": 2}, initializer_range=0.15
        )
        model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(MAX_STEPS):
        logits = model(tokens[None]).logits[0, answered - 1]
        losses = torch.nn.functional.cross_entropy(logits, tokens[answered], reduction="none")
        if (-losses).exp().min() > CERTAINTY:
            model.generation_config.update(do_sample=True, top_k=1)
            model.save_pretrained(folder)
            return starts
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError("the model has not learnt its conversation")
