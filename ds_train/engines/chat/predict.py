"""Have the model write an answer."""

from typing import Any

import torch

from data_tools.errors import UserError, placed
from data_tools.media import pictures
from data_tools.util.files import read_limited
from ds_train.engines.chat.config import Generation, PredictOptions
from ds_train.engines.chat.conversations import Conversation, with_marks
from ds_train.engines.chat.templates import Template

_MAX_IMAGE_BYTES = 1 << 30


def question_of(options: PredictOptions, template: Template) -> Conversation:
    """Make a conversation of `predict`'s keys. A model with no chat template continues the prompt."""
    if options.image and not template.sees_images:
        raise UserError("image: this model reads only text")
    if not template.processor.chat_template and not options.image and not options.system:
        return Conversation(text=options.prompt)
    images = []
    for path in options.image:
        with placed(path):
            images.append(pictures.decode(read_limited(path, _MAX_IMAGE_BYTES)))
    system = [{"role": "system", "content": options.system}] if options.system else []
    return with_marks([*system, {"role": "user", "content": options.prompt}], images)


def write_answer(model: Any, template: Template, question: Conversation, settings: Generation) -> str:
    """Generate up to the end of the assistant's turn.

    Args:
        model: The transformers model.
    """
    tokenizer = template.tokenizer
    inputs = {name: tensor.to(model.device) for name, tensor in template.generation_inputs(question).items()}
    end_of_turn = "" if question.text else template.end_of_turn
    stops = [
        token
        for token in (tokenizer.eos_token_id, tokenizer.added_tokens_encoder.get(end_of_turn))
        if token is not None
    ]
    sampling = {"temperature": settings.temperature} if settings.temperature else {}
    torch.manual_seed(settings.seed)
    tokens = model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=settings.max_tokens,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else None,
        use_cache=True,
    )
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
