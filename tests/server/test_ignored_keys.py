import json

from tests.servers import wait_until


def test_sampling_keys_beside_sampling_parameters_are_ignored_with_one_log_line(triton):
    def lines():
        return [line for line in triton.log.splitlines() if "small" in line and "Ignored" in line]

    def count(**keys):
        body = {"text_input": "Hi", "sampling_parameters": '{"ignore_eos": true}', **keys}
        body["return_num_output_tokens"] = True
        status, text = triton.http("POST", "/v2/models/small/generate", body)
        assert status == 200, text
        return json.loads(text)["num_output_tokens"]

    assert count(secret_key="secret text") == 16
    assert count(max_tokens=3, stop="secret text", secret_key=1) == 16
    assert count(max_tokens=3) == count(parameters={"temperature": 0}) == 16
    (line,) = wait_until(lines)
    assert "Ignored max_tokens, stop in" in line and "secret" not in triton.log
