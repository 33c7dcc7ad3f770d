"""Stream an answer over gRPC, with nothing but tritonclient.

bulkhead serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/stream.py "The capital of France is"
"""

import argparse
import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton


def tensor(name, value):
    kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
    return triton.InferInput(name, [1], kind).set_data_from_numpy(np.array([value], dtype))


def main():
    parser = argparse.ArgumentParser(description="Stream an answer from a Bulkhead model.")
    parser.add_argument("prompt")
    parser.add_argument("--address", default="127.0.0.1:8001")
    parser.add_argument("--model", default="llm")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()

    inputs = [
        tensor("text_input", options.prompt),
        tensor("stream", True),
        tensor("sampling_parameters", json.dumps({"max_tokens": options.max_tokens, "temperature": 0})),
    ]
    responses = queue.Queue()
    with triton.InferenceServerClient(options.address) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        client.async_stream_infer(options.model, inputs)
        while True:
            result, error = responses.get(timeout=60)
            if error:
                sys.exit(error.message())
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
            if result.get_response().parameters["triton_final_response"].bool_param:
                break
    print()


if __name__ == "__main__":
    main()
