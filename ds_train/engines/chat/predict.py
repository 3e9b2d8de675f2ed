"""Have the model write answers."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError, placed
from ds_train.engines.chat.config import ChatRecipe, Generation, PredictOptions
from ds_train.engines.chat.conversations import Conversation, with_marks
from ds_train.engines.chat.prompts import Prompt, read_prompts
from ds_train.engines.chat.templates import Template
from ds_train.task import Team
from ds_train.toolkit.image_files import read_image


def answer_prompts(
    model: Any, template: Template, recipe: ChatRecipe, options: PredictOptions, team: Team
) -> list[dict[str, Any]]:
    """Answer each of `predict`'s prompts on some rank, and return the rows to print.

    Args:
        model: The transformers model.
    """
    if options.image and not template.sees_images:
        raise UserError("image: this model reads only text")

    def answer(prompt: Prompt) -> dict[str, Any]:
        question = question_of(prompt, template)
        return prompt.shown | {"answer": write_answer(model, template, question, recipe.generation)}

    with tempfile.TemporaryDirectory() as scratch:
        prompts = read_prompts(options, recipe.prompt, Path(scratch))
        for prompt in prompts:  # A bad one fails now, and not after the others have been answered.
            question_of(prompt, template)
        return team.collect("Answering", answer, prompts, list)


def question_of(prompt: Prompt, template: Template) -> Conversation:
    """Decode a prompt's images, and make a conversation of it. With no chat template, it is plain text."""
    if not template.processor.chat_template and not prompt.images and len(prompt.messages) == 1:
        return Conversation(text=prompt.messages[0]["content"])
    if prompt.images and not template.sees_images:
        raise UserError(f"{prompt.place}: has images, but this model reads only text")
    images = list(map(read_image, prompt.images))
    with placed(prompt.place):
        return with_marks(prompt.messages, images, prompt.tools)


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
