"""Image requests in a real engine, with a small random SmolVLM whose pictures have several tiles."""

import json
import queue

import pytest
import tokenizers

from bulkhead import Chat, Engine, SamplingParams
from bulkhead.errors import Cancelled, InvalidArgument, Unsupported
from bulkhead.polling import wait_until
from tests.models.families.vision import MODELS
from tests.pictures import file_of, noise, question, with_images

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
# It drops a content that is a string, as SmolVLM's first template does.
TEMPLATE = """{% for message in messages %}{% for part in message.content %}
{%- if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory, faults):
    folder = tmp_path_factory.mktemp("seeing")
    MODELS["idefics3"].write(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<fake_token_around_image>", "<image>", "<global-img>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 32}}))
    settings = {"max_num_batched_tokens": 40, "num_kv_blocks": 33, "max_restarts": 9, "threads": 1}
    with Engine(folder, max_queued_bytes=400_000, **settings, **faults.settings) as engine:
        yield engine


def picture(seed):
    """Five tiles."""
    return noise((50, 40), seed)


def answers(engine, prompts, salt=None, **changes):
    """A `salt` of its own keeps a request from every cache."""
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, cache_salt=salt, **changes
    )
    return [
        [(sample.token_ids, sample.cumulative_logprob) for sample in output.outputs]
        for output in engine.generate(prompts, params, progress=False)
    ]


def test_every_form_of_a_prompt_gives_one_answer_and_the_picture_is_encoded_once(engine):
    image, before = picture(1), engine.stats().encoded_tiles
    text, marked = {"type": "text", "text": "What?"}, [{"type": "image"}, "What?"]
    forms = [
        with_images("<image>What?", file_of(image)),
        {"prompt": "<image>What?", "multi_modal_data": {"image": image}},
        {"prompt_token_ids": [260, *engine.generate("What?", progress=False)[0].prompt_token_ids]}
        | {"multi_modal_data": {"image": image}},
        Chat(question("What?", image)),
        Chat([{"role": "user", "content": [{"type": "image", "image": image}, text]}]),
        with_images(Chat([{"role": "user", "content": marked}]), image),
    ]
    first, *others = answers(engine, forms)
    assert others == [first] * 5
    assert answers(engine, with_images("Look: <image>What?", image)) != [first]
    assert engine.stats().encoded_tiles == before + 5
    assert answers(engine, with_images("<image>What?", picture(2))) != [first]


def test_a_template_that_wants_parts_gets_them_for_plain_text(engine):
    (output,) = engine.generate(Chat([{"role": "user", "content": "Hello"}]), PARAMS, progress=False)
    assert engine.detokenize(output.prompt_token_ids) == "Hello"


def test_a_batch_with_text_and_several_samples_changes_no_answer(engine):
    prompts = [with_images(f"{n}<image>and<image>?", picture(n), picture(n + 1)) for n in range(10, 13)]
    prompts += ["Only text", with_images("<image>", picture(10))]
    rules = {"n": 2, "seed": 1, "prompt_logprobs": 0}
    alone = [answers(engine, prompt, f"alone {at}", **rules)[0] for at, prompt in enumerate(prompts)]
    assert answers(engine, prompts, **rules) == alone


@pytest.mark.parametrize(
    ("fault", "when", "cause"),
    [
        ("kill", "encode", "crash"),
        ("stop", "encode", "hang"),
        ("device", "encode", "device"),
        ("kill", "after prefill", "crash"),
        ("device", "decode", "device"),
    ],
)
def test_a_request_goes_on_through_a_swap_or_a_replay(engine, faults, fault, when, cause):
    prompts = [with_images("<image>then<image>", picture(20), picture(21)), "Only text " * 5]
    expected, before = answers(engine, prompts), engine.stats().restarts[cause]
    wait_until(lambda: engine.stats().standby_pids)
    faults.inject(fault, when, rank=0)
    assert answers(engine, prompts, f"{fault} {when}") == expected
    assert engine.stats().restarts[cause] == before + 1


def test_a_bad_image_fails_alone_and_is_named(engine):
    good = file_of(picture(30))
    prompts = [with_images("<image><image>", good, good[:300]), with_images("<image>", good)]
    prompts += [
        with_images("<image>" * 7, *[good] * 7),
        Chat([{"role": "user", "content": [{"type": "image"}]}]),
    ]
    broken, served, long, empty = engine.generate(prompts, PARAMS, progress=False, return_errors=True)
    assert isinstance(broken, InvalidArgument) and broken.reason.startswith("image 2 of 2 cannot be decoded")
    assert len(served.outputs[0].token_ids) == 6
    assert "images alone have more than the 512 tokens" in long.reason and "with no data" in empty.reason
    with pytest.raises(Unsupported, match="remove the image"):
        engine.embed(with_images("<image>", good))


def test_a_burst_waits_undecoded_while_pixels_fill_their_share_of_the_queue(engine, faults):
    """Each tiny file makes 3,840 bytes of pixels, and the share is made smaller than three of those."""
    admission, items = engine._thread.admission, queue.SimpleQueue()
    file = file_of(noise((2, 2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bulkhead.engine.inputs.admission._FOR_PIXELS", 10_000 / 400_000)
        faults.hold()
        ids = [
            engine.submit(with_images("<image>", file), PARAMS, items.put, stream=False) for _ in range(12)
        ]
        wait_until(lambda: len(engine._thread.engine_loop._images._freed._waiters) == 2)
        requests = list(map(admission.get, ids))
        assert sum(bool(request.pixel_bytes) for request in requests) in (3, 4)
        assert admission.held_bytes > sum(request.pixel_bytes for request in requests) + 12 * 4096
        engine.abort(ids[0]), engine.abort(ids[5])
        wait_until(lambda: len(admission) == 10)
        faults.release()
        ended = [items.get(timeout=60) for _ in ids]
    assert [isinstance(item, Cancelled) for item in ended] == [True] * 2 + [False] * 10
    assert all(item.finished for item in ended[2:]) and not admission.held_bytes
