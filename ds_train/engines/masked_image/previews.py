"""Images that show what the generator predicts for validation samples."""

from typing import TYPE_CHECKING

from ds_train.engines.masked_image.data import to_pixels
from ds_train.engines.masked_image.model import Generator, hidden_flags
from ds_train.task import Batch

if TYPE_CHECKING:
    from ds_train.engines.masked_image.generator_engine import GeneratorEngine


def generator_previews(engine: "GeneratorEngine", model: Generator, batch: Batch) -> Batch:
    """Return uint8 images [batch, size, size, 3] by caption.

    A prediction shows the likeliest tokens, given the true tokens of every coarser scale.
    """
    labels = batch["labels"]
    hidden = batch.get("hidden")
    tokens = engine.tokens_of(batch)
    decode = engine.tokenizer.decode
    images = {"reconstruction": decode(tokens)}
    if hidden is not None:
        flags = hidden_flags(hidden, engine.scales.length)
        cells = flags[:, engine.scales.spans[-1]].unflatten(1, (1, engine.scales.sides[-1], -1))
        covered = cells.repeat_interleave(engine.sizes.stride, 2).repeat_interleave(engine.sizes.stride, 3)
        images["masked input"] = decode(tokens, flags).masked_fill(covered, 0)
    images["next-scale prediction"] = decode(engine.logits(model, labels, tokens, None).argmax(-1))
    if hidden is not None:
        predicted = engine.logits(model, labels, tokens, hidden).argmax(-1)
        images["masked prediction"] = decode(tokens.scatter(1, hidden, predicted))

    previews = {"original": batch["pixels"]} if "pixels" in batch else {}
    previews |= {caption: to_pixels(image) for caption, image in images.items()}
    sample_ids = [(label, number) for number, label in enumerate(labels.tolist())]
    previews["sample of the class"] = engine.image_sampler(model, engine.recipe.sampling)(sample_ids)
    return {caption: pixels.cpu().numpy() for caption, pixels in previews.items()}
