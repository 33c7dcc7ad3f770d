"""SmolVLM and Idefics3: Llama behind SigLIP and one projection."""

from dataclasses import replace
from functools import partial

from bulkhead.ipc.vision import Processor
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import llama
from bulkhead.models.families.siglip import siglip
from bulkhead.models.layers.linear import Linear
from bulkhead.models.layers.vision.tower import Tower

# Published files keep these from training. transformers reads none of them.
_IDLE_KEYS = (
    *("perceiver_config", "pixel_shuffle_factor", "qk_layer_norms", "use_resampler", "neftune_noise_alpha"),
)
# They also leave out sizes that equal these.
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 12}


def smolvlm(config: Config) -> Description:
    config.only("model_type", "llama")
    config.assume(**_LLAMA)
    for key in _IDLE_KEYS:
        config.get(key)
    model = llama(config)
    return replace(
        model,
        prefixes=("model.text_model.", "text_model."),
        unused=rf"{model.unused}|(model\.)?(vision_model|connector)\..*",
    )


def _tower(processor: Processor, whole: Config, text: Description) -> Tower:
    config, merge = whole.section("vision_config"), whole.size("scale_factor", 2)
    config.assume(**_SIGLIP, image_size=224, patch_size=32)
    tower = siglip(config, processor, whole.size("image_token_id", 128_257, least=0), merge)
    return replace(
        tower,
        merger=(Linear(("modality_projection.proj",), tower.width * merge**2, (text.hidden_size,)),),
        prefixes=("model.vision_model.", "vision_model."),
        merger_prefixes=("model.connector.", "connector."),
    )


FAMILIES = {
    "idefics3": Family("Idefics3", smolvlm, "text_config", partial(_tower, "idefics3")),
    "smolvlm": Family("SmolVLM", smolvlm, "text_config", partial(_tower, "smolvlm")),
}
