from tests.models.families import dense, gemma4, gemma_vision, hybrids, latent, llama4, mixtures, vision

MODELS = dense.MODELS | gemma4.MODELS | hybrids.MODELS | latent.MODELS | llama4.MODELS | mixtures.MODELS
MODELS |= vision.MODELS | gemma_vision.MODELS
MAIN = [name for name, model in MODELS.items() if model.main]
