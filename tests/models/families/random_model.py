"""A small random model of a family: transformers builds it, writes it, and is the reference."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from tests.checkpoints import TOKENS, randomize, write_tokenizer


@dataclass(frozen=True)
class RandomModel:
    model_type: str
    config: dict
    """The text model's sizes and options. Test sequences have 44 tokens, so windows must be shorter."""
    wrapper: dict | None = None
    """For a model with a vision part: the rest of its configuration, beside `text_config`."""
    adjust: Callable | None = None
    """Takes the model once every parameter is random, to fill buffers and set ranges."""
    publish: Callable | None = None
    """Takes the saved folder, where published checkpoints differ from what transformers writes."""
    lora_targets: list | str | None = None
    """PEFT's `target_modules`, if not all that Bulkhead takes."""
    main: bool = False
    """It also runs in the slower tests, such as on the CUDA kernels and in an engine."""
    tiles: tuple = ()
    """If its tower is served: the heights and widths, in pixels, of three tiles to try it on."""
    image_inputs: Callable | None = None
    """Takes transformers' model, token ids and tiles, and gives the model's other inputs. See `vision.py`."""
    processor: dict | None = None
    """The `mm_processor_kwargs` under which an engine leaves the first of those tiles as it is."""

    def build(self):
        text = copy.deepcopy(TOKENS | self.config)
        if self.wrapper is None:
            auto, config = transformers.AutoModelForCausalLM, text
        else:
            auto = transformers.AutoModelForImageTextToText
            config = copy.deepcopy(self.wrapper) | {"text_config": text}
        config = transformers.AutoConfig.for_model(self.model_type, **config)
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation="eager").eval()
        randomize(model)
        if self.adjust:
            with torch.no_grad():
                self.adjust(model)
        return model

    def write(self, folder):
        """Gives transformers' model."""
        model = self.build()
        model.save_pretrained(folder)
        write_tokenizer(folder)
        if self.publish:
            self.publish(folder)
        return model
