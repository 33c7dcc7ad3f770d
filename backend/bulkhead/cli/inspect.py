"""`bulkhead inspect`: whether a model is served and what it needs, with no weights fetched."""

import json
import re
from pathlib import Path
from typing import Any

from msgspec import structs

from bulkhead import hub, values
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import show, show_warnings, table
from bulkhead.engine.inputs.draft_tokenizer import check_token_ids, tokenizer_if_any
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.machine import show_bytes
from bulkhead.settings import Settings, parse_settings

_USUAL_LENGTH = 32_768
_IMPLEMENTATIONS = {"native": "yes, natively", "transformers": "yes, through transformers"}


def main(arguments: list[str]) -> int:
    parser = Parser("inspect", usage="%(prog)s MODEL [--json] [--gpu-size GB] [--SETTING VALUE ...]")
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model folder or its config.json")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--gpu-size", default="80", metavar="GB", help="one GPU's memory, as it is sold; default: %(default)s"
    )
    parser.add_settings()
    options = parser.parse(arguments)
    show_warnings()

    # A card's "80 GB" are GiB.
    size = values.number(1, 1e5)("--gpu-size", re.sub(r"(?i)\s*G(i?B)?$", "", options.gpu_size))
    path = Path(options.model)
    model = path.parent.absolute() if path.name == "config.json" else options.model
    try:
        report = _inspect(parse_settings({"model": model, **options.settings}), int(size * 2**30))
    except BulkheadError as error:
        if not options.json:
            raise
        report = {"implementation": None, "reason": error.reason}
    report = {"model": options.model, **report}
    show(json.dumps(report, indent=2) if options.json else table(_rows(report)))
    return int(not report["implementation"])


def _inspect(settings: Settings, gpu_bytes: int) -> dict[str, Any]:
    folder = hub.fetch_metadata(settings)
    draft_folder = hub.fetch_metadata(settings.draft) if settings.draft else None
    if settings.draft and (tokenizer := tokenizer_if_any(settings)):
        check_token_ids(tokenizer, settings.draft)

    # These import torch, which a mistyped name need not wait for.
    from bulkhead.models import footprint
    from bulkhead.models.config_files import ConfigFiles

    configs = ConfigFiles(folder, draft=ConfigFiles(draft_folder) if draft_folder else None)
    asked = (settings.tensor_parallel_size, settings.pipeline_parallel_size)
    definition = footprint.open_for_sizing(configs, settings, *asked)
    longest = definition.sizes.max_model_len
    length = settings.max_model_len or min(longest, _USUAL_LENGTH)
    if length > longest:
        raise InvalidArgument(
            f"max_model_len is {length:,} and the model's configuration allows {longest:,}; lower it, or "
            "leave it out"
        )
    notes = []
    if settings.model_impl not in ("auto", definition.implementation) and asked != (1, 1):
        notes.append("the model runs natively although model_impl is transformers, which has only one rank")
    settings = structs.replace(settings, model_impl=definition.implementation)
    if asked != (1, 1):
        definition = footprint.open_for_sizing(configs, settings, 1)
    whole = footprint.measure(definition, settings)
    ranks, stages = footprint.fewest_gpus(configs, settings, whole, gpu_bytes, length) or (None, None)
    return {
        "implementation": definition.implementation,
        "tasks": list(whole.tasks),
        "input_modalities": ["text", "image"] if definition.sizes.vision else ["text"],
        "dtype": definition.dtype,
        "max_model_len": longest,
        "weight_bytes": whole.weight_bytes,
        "cache_bytes_per_token": whole.token_bytes,
        "state_bytes_per_sequence": whole.state_bytes,
        "image_bytes": whole.image_bytes,
        "sequence_length": length,
        "cache_bytes_per_sequence": whole.cache_bytes(length),
        "gpu_bytes": gpu_bytes,
        "gpus": ranks * stages if ranks and stages else None,
        "tensor_parallel_size": ranks,
        "pipeline_parallel_size": stages,
        "notes": [*notes, *whole.notes],
    }


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    sequence = f"a sequence of {report['sequence_length']:,} tokens"
    gpus = f"no number of them holds the model and {sequence}"
    if report["implementation"] == "transformers":
        gpus = f"one does not hold the model and {sequence}, and the fallback cannot use several"
    if report["gpus"]:
        flags = [
            f" --{key.replace('_', '-')} {report[key]}"
            for key in ("tensor_parallel_size", "pipeline_parallel_size")
            if report[key] > 1
        ]
        gpus = f"{report['gpus']} for the model and {sequence}{':' if flags else ''}{''.join(flags)}"
    cache = (
        f"{report['cache_bytes_per_token'] / 1024:,.1f} KiB a token; "
        f"{show_bytes(report['cache_bytes_per_sequence'])} for {sequence}"
    )
    state, images = report["state_bytes_per_sequence"], report["image_bytes"]
    return [
        ("Served", _IMPLEMENTATIONS[report["implementation"]]),
        ("Tasks", ", ".join(report["tasks"])),
        ("Input", " and ".join(report["input_modalities"])),
        ("Context", f"up to {report['max_model_len']:,} tokens"),
        ("Weights", show_bytes(report["weight_bytes"])),
        ("Cache", cache if report["cache_bytes_per_token"] else "none"),
        ("State", f"{show_bytes(state)} a sequence" if state else "none"),
        *([("Images", f"{show_bytes(images)} in each rank, for the largest and a cache")] if images else []),
        (f"GPUs of {report['gpu_bytes'] / 2**30:g} GB", gpus),
        *(("Note", note) for note in report["notes"]),
    ]
