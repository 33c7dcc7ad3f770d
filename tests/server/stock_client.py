"""Requests made with tritonclient alone, as a user's client makes them."""

import json
import queue

import numpy as np
import tritonclient.grpc as grpc_client


def tensor(name, value):
    if isinstance(value, bool):
        kind, array = "BOOL", np.array([value])
    elif isinstance(value, list):
        kind, array = "INT32", np.array(value, np.int32)
    else:
        kind, array = "BYTES", np.array([json.dumps(value) if isinstance(value, dict) else value], object)
    return grpc_client.InferInput(name, array.shape, kind).set_data_from_numpy(array)


def infer(triton, model="llm", parameters=None, **inputs):
    """Each response's outputs by name, or the text of the error."""
    answers, responses = queue.Queue(), []
    with grpc_client.InferenceServerClient(triton.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put((result, error)), stream_timeout=120)
        client.async_stream_infer(model, [tensor(*item) for item in inputs.items()], parameters=parameters)
        while True:
            result, error = answers.get(timeout=120)
            if error:
                return error.message()
            response = result.get_response()
            responses.append({output.name: result.as_numpy(output.name) for output in response.outputs})
            if response.parameters["triton_final_response"].bool_param:
                return responses


def text_of(responses, sample=0):
    return b"".join(response["text_output"][sample] for response in responses).decode()
