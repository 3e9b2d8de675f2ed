"""A task that trains any model of the zoo on its own loss, with random inputs."""

from torch.nn.functional import interpolate

from ds_train import pretrained
from ds_train.config import Recipe
from ds_train.task import Engine, Outcome
from tests.support.zoo_models import ZOO


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1))


class ZooRecipe(Recipe):
    architecture: str
    model: str
    lora: bool = False
    enlarge: int = 1


class ZooEngine(Engine):
    @classmethod
    def write_assets(cls, recipe, origins, folder):
        pretrained.write_config("model", recipe.model, folder)

    def build_model(self):
        model = pretrained.blank_model(ZOO[self.recipe.architecture].kind, self.assets)
        return with_lora(model) if self.recipe.lora else model

    def pretrained(self):
        kind = ZOO[self.recipe.architecture].kind
        return [pretrained.weights_for(kind, "model", self.recipe.model, self.assets)]

    def prepare(self, sample, rng, context):
        return sample.row

    def collate(self, examples, rng, context):
        inputs = ZOO[self.recipe.architecture].inputs(rng, len(examples))
        if self.recipe.enlarge > 1:
            pixels = inputs["pixel_values"]
            inputs["pixel_values"] = interpolate(pixels, scale_factor=self.recipe.enlarge, mode="bilinear")
        return {"inputs": inputs, "count": len(examples)}

    def weights(self, context):
        return {"own": 1.0}

    def counts(self, batch):
        return {"own": batch["count"]}

    def losses(self, model, batch):
        return Outcome({"own": model(**batch["inputs"]).loss * batch["count"]})


RECIPE, ENGINE = ZooRecipe, ZooEngine
