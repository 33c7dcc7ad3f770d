"""What `config.pbtxt` says about a model's instances: how many there are, and which GPUs each gets."""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from bulkhead.errors import InvalidArgument
from bulkhead.settings import Settings
from bulkhead.values import show


def assign_gpus(settings: Settings, config: Mapping[str, Any], kind: str, device_id: int) -> Settings:
    """The settings for this instance. Only KIND_GPU and GPU_DEVICE_IDS take the choice from `model.json`."""
    ranks = settings.ranks
    if kind == "GPU":
        if ranks > 1:
            raise InvalidArgument(
                f"KIND_GPU gives an instance one GPU, and this model has {ranks} ranks; "
                "use KIND_MODEL in config.pbtxt"
            )
        return settings if settings.device == "cpu" else structs.replace(settings, device=f"cuda:{device_id}")
    if listed := config.get("parameters", {}).get("GPU_DEVICE_IDS", {}).get("string_value", "").strip():
        ids = [part.strip() for part in listed.split(",")]
        are_numbers = all(re.fullmatch(r"[0-9]{1,4}", part) for part in ids)
        if not are_numbers or not ranks == len(ids) == len(set(ids)):
            raise InvalidArgument(
                f"GPU_DEVICE_IDS in config.pbtxt must list {ranks} different GPU numbers, one for each rank, "
                f"not {show(listed)}"
            )
        if spares := [number for number in settings.spare_gpus or () if number not in map(int, ids)]:
            ids += map(str, spares)
        if settings.spare_gpus:
            settings = structs.replace(settings, spare_gpus=tuple(range(ranks, len(ids))))
        # The numbers count among the GPUs that the server was given.
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            given = [part.strip() for part in visible.split(",")]
            if max(map(int, ids)) >= len(given):
                also = f" and spare_gpus is {spares}" if spares else ""
                raise InvalidArgument(
                    f"GPU_DEVICE_IDS is {show(listed)}{also}, and CUDA_VISIBLE_DEVICES gives the server "
                    f"{len(given)} GPUs; count them from 0"
                )
            ids = [given[int(number)] for number in ids]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
    return settings


def count_instances(config: Mapping[str, Any]) -> int:
    groups = config.get("instance_group", [])
    return sum(group.get("count", 1) * max(1, len(group.get("gpus", []))) for group in groups)
