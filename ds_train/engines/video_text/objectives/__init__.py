"""What the model can be trained for. An objective turns samples into texts, and logits into losses."""

from ds_train.engines.video_text.config import Kind
from ds_train.engines.video_text.objectives.base import Objective
from ds_train.engines.video_text.objectives.captions import Captioning
from ds_train.engines.video_text.objectives.matching import ChoiceByMatching, Pretraining, Retrieval
from ds_train.engines.video_text.objectives.questions import Choice, ClassifierQa, OpenQa

OBJECTIVES: dict[Kind, type[Objective]] = {
    "pretrain": Pretraining,
    "retrieval": Retrieval,
    "caption": Captioning,
    "qa": ClassifierQa,
    "open-qa": OpenQa,
    "choice": Choice,
    "choice-by-matching": ChoiceByMatching,
}
