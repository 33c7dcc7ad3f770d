"""Stubs that share a model's name: its instances, and its old and new copies."""

from bulkhead.launch import write_model
from tests.servers import Triton, wait_until, wait_until_gone


def test_metrics_hold_through_a_failed_reload_a_reload_and_an_unload(tiny_llama, tmp_path):
    settings = {"model": tiny_llama, "standby": False, "threads": 1}
    version = write_model(tmp_path, "llm", settings)

    def generate_until(total):
        triton.generate("Hello", max_tokens=5, ignore_eos=True)
        wait_until(lambda: triton.metric("vllm:generation_tokens_total") == total)

    with Triton(tmp_path) as triton:
        first = triton.rank_pids()
        write_model(tmp_path, "llm", settings | {"max_model_length": 9})
        status, text = triton.load()
        assert status == 400 and "model.json" in text and "max_model_len" in text
        generate_until(5)
        assert triton.rank_pids() == first

        write_model(tmp_path, "llm", settings)
        assert triton.load()[0] == 200
        wait_until_gone(first)
        generate_until(10)
        wait_until(lambda: triton.rank_pids() != first)

        write_model(tmp_path, "llm", settings)
        config = version.parent / "config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", "count: 2"))
        assert triton.load()[0] == 200

        def instances():
            return {
                labels.get("model_instance") for labels, _ in triton.metrics().series("bulkhead_rank_pid")
            }

        wait_until(lambda: len(instances()) == 2 and None not in instances())
        generate_until(15)

        processes = triton.processes()[1:]
        triton.unload()
        wait_until_gone(processes)
        assert triton.metrics().state("llm") is None
        assert triton.metric("vllm:generation_tokens_total") == 15
