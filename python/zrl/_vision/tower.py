"""Loads a model's vision tower without its language model, and runs it."""

import inspect
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoConfig

from .._errors import InputError

UNUSED_MODULES = ("language_model", "text_model", "audio_tower", "embed_audio")


def without_language_model(model_class: Any) -> Any:
    """Returns a class whose `from_pretrained` reads only the tower's weights.

    Its modules are made on the meta device, so those that it drops again cost nothing. It keeps its base's
    name and module, by which transformers finds how a family's older checkpoints spell their tensors.
    """

    def initialise(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        for name in UNUSED_MODULES:
            if hasattr(self, name):
                setattr(self, name, None)

    members = {"__init__": initialise, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


class Tower:
    def __init__(self, folder: str, dtype: str, gpu: int | None) -> None:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Only the language model is quantised, which the rank has checked.
        vars(config).pop("quantization_config", None)
        self._dtype = getattr(torch, dtype)
        model, report = without_language_model(MODEL_MAPPING[type(config)]).from_pretrained(
            folder, config=config, dtype=self._dtype, use_safetensors=True, output_loading_info=True
        )
        if report["missing_keys"]:
            raise InputError(f"the model's weights lack its vision tower's {min(report['missing_keys'])}")
        self._device = f"cuda:{gpu}" if gpu is not None and torch.cuda.is_available() else "cpu"
        # cuDNN would otherwise round the inputs of an fp32 convolution, and the patch embedding is one.
        torch.backends.cudnn.allow_tf32 = False
        self._model = model.to(self._device)

    @torch.inference_mode()
    def embed(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Returns one image's embeddings and any DeepStack features, as `[layers, tokens, hidden size]`.

        Images go through the tower one by one, so that no result depends on the others in its batch.
        """
        wanted = inspect.signature(self._model.get_image_features).parameters
        own = {name: torch.as_tensor(inputs[name]).to(self._device) for name in wanted if name in inputs}
        own["pixel_values"] = own["pixel_values"].to(self._dtype)
        output = self._model.get_image_features(**own, return_dict=True)
        layers = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        stacked = torch.stack([torch.cat([part.flatten(0, -2) for part in parts]) for parts in layers])
        return stacked.to("cpu", self._dtype).contiguous()
