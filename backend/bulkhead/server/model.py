"""The class that Triton's Python backend calls."""

import gc
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import triton_python_backend_utils as pb_utils

from bulkhead.errors import BulkheadError
from bulkhead.files import to_path
from bulkhead.libraries import explaining_failure
from bulkhead.server import config, instance_group
from bulkhead.server.instance_lease import InstanceLease
from bulkhead.server.launcher_channel import FailureReport, LauncherChannel
from bulkhead.server.log import TritonHandler
from bulkhead.server.metrics import MetricsReporter
from bulkhead.server.multi_lora import MultiLoraFile
from bulkhead.server.triton_text import to_triton_text
from bulkhead.settings import Settings, read_settings

if TYPE_CHECKING:
    from bulkhead.server.service import Service

log = logging.getLogger("bulkhead")


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        config.complete(model_config)
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        self._handler = TritonHandler(args["model_name"])
        self._handler.attach()
        self._reporter: MetricsReporter | None = None
        launcher = LauncherChannel.of_this_server()
        try:
            self._service = self._start(args, launcher)
        except Exception as cause:
            error = cause if isinstance(cause, BulkheadError) else BulkheadError(repr(cause))
            if error is not cause:
                log.exception("The model did not load")
            if launcher:
                launcher.post_failed(
                    FailureReport(args["model_name"], error.code, to_triton_text(error.reason))
                )
            self._release()
            raise pb_utils.TritonModelException(to_triton_text(str(error))) from None
        # What exists now stays for good, and need not be walked by every full collection.
        gc.freeze()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._service.submit(request)

    def is_ready(self) -> bool:
        return self._service.is_ready

    def finalize(self) -> None:
        self._service.close()
        self._release()

    def _start(self, args: dict[str, str], launcher: LauncherChannel | None) -> "Service":
        # Triton starts one more stub just to complete the configuration, which has no use for the engine.
        with explaining_failure():
            from bulkhead.server.service import Service

        model_config = json.loads(args["model_config"])
        config.check(model_config)
        folder = to_path(pb_utils.get_model_dir())
        settings = read_settings(Path(os.path.realpath(folder)) / "model.json")
        if launcher:
            settings = msgspec.convert(msgspec.to_builtins(settings) | launcher.overrides(), Settings)
        kind, device_id = args["model_instance_kind"], int(args["model_instance_device_id"])
        settings = instance_group.assign_gpus(settings, model_config, kind, device_id)
        multi_lora = MultiLoraFile(folder) if settings.enable_lora else None
        if multi_lora is None and (folder / "multi_lora.json").exists():
            log.warning("multi_lora.json has no effect, since enable_lora is not set in model.json")

        name, version = args["model_name"], args["model_version"]
        instance: str | None = None
        if instance_group.count_instances(model_config) > 1:
            instance = args["model_instance_name"] + (f"_gpu{device_id}" if kind == "GPU" else "")
        lease = InstanceLease(name, version, instance, launcher)
        heals = launcher.heals().counts.get(name, 0) if launcher else 0
        try:
            self._reporter = MetricsReporter({"model": name, "version": version}, instance, lease, heals)
        except pb_utils.TritonModelException as error:
            log.warning("This server takes no metrics from the model: %s", error)
        return Service(name, settings, multi_lora, self._reporter, launcher, lease)

    def _release(self) -> None:
        if self._reporter:
            self._reporter.close()
        self._handler.detach()
