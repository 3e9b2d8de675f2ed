"""Show what the masked autoencoder makes of a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.touch_align import colours
from ds_train.engines.touch_align.model import TouchAlign
from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES
from ds_train.task import Batch


def reconstruction_images(model: TouchAlign, patches: Tensor, batch: Batch) -> dict[str, np.ndarray]:
    """Draw the last frame that the encoder sees, its reconstruction, and a clip's predicted next frame.

    Args:
        model: The whole model.
        patches: The batch's touches, as [count, patches, frames, values].
        batch: Has `sensors` and `kept`.

    Returns:
        By caption, uint8 [count, size, size, 3].
    """
    predicted = model(patches, batch["sensors"], kept=batch["kept"])["pixels"]
    is_visible = functional.one_hot(batch["kept"], patches.shape[1]).any(1)[..., None]
    last = min(SEEN_FRAMES, patches.shape[2]) - 1
    rows = {
        "original": patches[:, :, last],
        "masked input": patches[:, :, last] * is_visible,
        "reconstruction": torch.where(is_visible, patches[:, :, last], predicted[:, :, last]),
    }
    if last:
        rows |= {"next frame": patches[:, :, -1], "its prediction": predicted[:, :, -1]}
    # Undo `patchify`, with the sheet's rows in place of frames.
    patch = model.touch.kernel.shape[-1]
    cells = torch.stack(list(rows.values()), dim=1).unflatten(3, (patch, patch, 3))
    images = cells.unflatten(2, (model.decoder.side, -1)).permute(0, 1, 6, 2, 4, 3, 5)
    pixels = colours.to_pixels(images.flatten(5).flatten(3, 4)).cpu().numpy()
    return dict(zip(rows, pixels.swapaxes(0, 1), strict=True))
