"""OpenVINO GenAI with no server. It runs in that package's own interpreter, so it imports nothing of ours.

The first line on stdout is the version. Each line on stdin then holds requests and a number of streams, and
is answered with the seconds that they took and the length of each answer.
"""

import json
import os
import sys
import time
from typing import Any

# OpenVINO sends no usage reports where this is set. It looks when it is imported.
os.environ["CI"] = "true"

import numpy as np
import openvino
import openvino_genai as genai


def configure(request: dict[str, Any]) -> Any:
    config = genai.GenerationConfig(max_new_tokens=request["answer_tokens"], ignore_eos=True)
    if request["temperature"]:
        config.do_sample, config.temperature, config.top_p = True, request["temperature"], request["top_p"]
    return config


def main() -> None:
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    properties = {name: options.pop(name) for name in list(options) if name.isupper()}
    scheduler = genai.SchedulerConfig()
    for name, value in options.items():
        setattr(scheduler, name, value)
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    print(json.dumps(genai.__version__), flush=True)
    for line in sys.stdin:
        requests, streams = json.loads(line)
        prompts = [openvino.Tensor(np.array([request["prompt"]], np.int64)) for request in requests]
        configs = [configure(request) for request in requests]
        results, started = [], time.perf_counter()
        # Answers are of one length, so the streams of a batch end together.
        for first in range(0, len(requests), streams):
            results += pipeline.generate(prompts[first : first + streams], configs[first : first + streams])
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, [len(result.m_generation_ids[0]) for result in results]]), flush=True)


if __name__ == "__main__":
    main()
