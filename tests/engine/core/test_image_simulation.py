"""The real engine loop with images, against ranks that check every rule of `ipc/vision.py`.

A simulated image token's value follows from its tile's pixels, so a wrong tile or a wrong cache hit changes
the results.
"""

import random
from collections import Counter
from itertools import pairwise

import pytest
from msgspec import structs

from bulkhead import SamplingParams
from bulkhead.engine.core.prompt_tiles import PromptTile
from bulkhead.engine.inputs.images.config import ProcessorConfig
from bulkhead.engine.inputs.images.packed import PackedImage
from bulkhead.engine.inputs.images.preprocessor import DecodedImage, ImagePreprocessor
from bulkhead.engine.request import RequestState
from bulkhead.gateway.api_errors import api_error_for
from bulkhead.ipc.messages import Step
from bulkhead.ipc.vision import MAX_UNFINISHED_TILES, EncodeTile, Tile, VisionSpec
from tests.cache_layouts import RECURRENT
from tests.engine.core.simulator import GRAMMAR, Client, FakeSupervisor, Simulation, simulated_threads
from tests.simulated_speculation import SimulatedSpeculation

IMAGE, BLOCKS, POISON, GREY = 7, 3, 66, 0x80
SPEC = VisionSpec(
    processor="idefics3",
    image_token_id=IMAGE,
    patch_size=1,
    merge_size=1,
    max_tile_tokens=8,
    blocks=BLOCKS,
    width=0,
    block_weights=1,
    feature_size=1,
)
"""A block costs twice a tile's tokens. An image is a list of tiles, each with a byte for each token."""


def features(pixels):
    return [hash((*pixels, offset)) for offset in range(len(pixels))]


class ListedTiles(ImagePreprocessor):
    def decode(self, what, image, salt, tier):
        tiles = [PromptTile(0, 1, len(each), each.ljust(20), Tile(1, len(each), each)) for each in image.data]
        return DecodedImage([""] * (len(tiles) + 1), tiles)


class SeeingSupervisor(FakeSupervisor):
    def __init__(self, config, *rest):
        super().__init__(config, *rest)
        self.step_timeout.encoder_slice_flops = 1
        self._tiles, self.encoded, self.order = {}, Counter(), []

    @property
    def next_pixels(self):
        """Those that the oldest command begins to encode."""
        command = self._commands[0][0]
        return command.tile.pixels if isinstance(command, EncodeTile) and command.tile else b""

    @property
    def busy(self):
        return bool(self._commands)

    def encode_tile(self, command, flops, timeout_scale, on_done):
        assert not self.recovering
        self._commands.append((command, on_done))

    def reply(self, not_finite):
        command, on_done = self._commands[0]
        self.order.append(type(command))
        if isinstance(command, Step):
            return super().reply(not_finite)
        self._commands.popleft()
        for key in command.free:
            self._tiles.pop(key)
        assert (command.tile is None) == (command.first_block > 0)
        pixels, done = (command.tile.pixels, 0) if command.tile else self._tiles[command.key]
        assert done == command.first_block < command.end_block <= BLOCKS
        self._tiles[command.key] = pixels, command.end_block
        self.encoded[pixels] += command.end_block == BLOCKS
        assert sum(len(pixels) for pixels, _ in self._tiles.values()) <= self._config.encoder_cache_tokens
        assert sum(done < BLOCKS for _, done in self._tiles.values()) <= MAX_UNFINISHED_TILES
        on_done(0.0)

    def _compute(self, step):
        for span in step.image_spans:
            pixels, done = self._tiles[span.key]
            assert done == BLOCKS and len(pixels) == span.rows * span.columns
            assert not self._config.vision.bidirectional or span.offset + span.count == len(pixels)
            step.tokens[span.first : span.first + span.count] = features(pixels)[span.offset :][: span.count]
        return super()._compute(step)

    def fail(self, num_begun):
        self._tiles.clear()
        super().fail(0)


class ImageSimulation(Simulation):
    supervisor_class = SeeingSupervisor

    def __init__(self, letters, threads, bidirectional=False, cache_tokens=64, slice_flops=1, **options):
        (preprocessor, tokenizer), spec = letters, structs.replace(SPEC, bidirectional=bidirectional)
        config = ProcessorConfig(None, 8, 1.0, (0, 0, 0), (1, 1, 1), None)
        preprocessor.images = ListedTiles(spec, config, tokenizer, 8, 8)
        options = {"blocks": 40, "step_tokens": 12, **options}
        super().__init__(*letters, threads, vision=spec, encoder_cache_tokens=cache_tokens, **options)
        self.supervisor.step_timeout.encoder_slice_flops = slice_flops

    def ask(self, parts, max_tokens=3, **rules):
        """Each part is a token, or an image."""
        params = SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "logprobs": 0, **rules})
        seen = [
            value
            for part in parts
            for value in ([part] if isinstance(part, int) else [v for tile in part for v in features(tile)])
        ]
        client, number = Client(self._windows, seen, params, self.finished.append), len(self.clients)
        packed, _ = self._preprocessor.pack([part if isinstance(part, int) else IMAGE for part in parts])
        images = [PackedImage(part) for part in parts if not isinstance(part, int)]
        request = RequestState(str(number), number, packed, params, client.listen, True, 1, images=images)
        self.admission.enter(request, lambda: self.threads.call_soon(self.engine.add_request, request, None))
        client.request = request
        self.clients.append(client)
        return client

    def run_out(self, until=lambda: False, kills=lambda pixels: False):
        for _ in range(20_000):
            self.settle()
            if until() or not self.supervisor.busy:
                return
            if kills(self.supervisor.next_pixels):
                self.fail()
                self.recover()
            else:
                self.reply()
        raise AssertionError("the requests do not finish")

    def check(self):
        for client in self.clients:
            client.check()
        assert not self.scheduler.running and not self.admission.held_bytes


@pytest.fixture
def simulation(letters):
    with simulated_threads() as threads:
        yield lambda **options: ImageSimulation(letters, threads, **options)
    letters[0].images = None


def random_request(sim, chance, tiles):
    parts = [
        chance.sample(tiles, chance.randint(1, 2)) if chance.random() < 0.3 else chance.randint(0, 1)
        for _ in range(chance.randint(1, 6))
    ]
    while sum(1 if isinstance(part, int) else len(b"".join(part)) for part in parts) > 34:
        parts.pop()
    rules = {"priority": chance.randint(0, 1), "n": chance.choice([1, 1, 3]), "seed": 1, "temperature": 1}
    if chance.random() < 0.2:
        rules["structured_outputs"] = {"regex": GRAMMAR}
    sim.ask(parts, chance.randint(1, 5), **rules)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("stages", [1, 2])
def test_any_order_of_events_gives_every_request_its_own_pictures(simulation, bidirectional, stages):
    seen = Counter()
    # In the last two, one lost step begins within a tile that another holds whole.
    for seed in [*range(25), 122, 185]:
        chance = random.Random(seed)
        layers = chance.choice([[0], [0, 5], [RECURRENT, 0]])
        sim = simulation(
            bidirectional=bidirectional,
            stages=stages,
            windows=[layers] * stages,
            state_slots=chance.choice([6, 30]) if RECURRENT in layers else 0,
            rows=chance.choice([2, 9]),
            step_tokens=chance.choice([8, 9, 20]),
            blocks=chance.choice([11, 14, 60]),
            chunk=chance.choice([2, 100]),
            cache_tokens=chance.choice([8, 12, 64]),
            slice_flops=chance.choice([1, 30, 1000]),
            speculation=SimulatedSpeculation() if chance.random() < 0.5 else None,
        )
        tiles = [bytes([shade]) * chance.choice([1, 3, 8]) for shade in range(chance.choice([2, 12]))]
        fault_odds = chance.choice([0, 0.02, 0.15])
        for _ in range(120):
            sim.settle()
            if chance.random() < 0.15:
                random_request(sim, chance, tiles)
            elif chance.random() < 0.03 and sim.clients:
                sim.cancel(chance.choice(sim.clients))
            elif chance.random() < fault_odds:
                seen["faults in an encode"] += bool(sim.engine.core._encodes)
                sim.fail()
                sim.recover(keep_cache=chance.random() < 0.7)
            elif sim.supervisor.busy:
                sim.reply()
        sim.run_out()
        sim.check()
        seen["answers"] += sum(not client.error for client in sim.clients)
        seen["preemptions"] += sim.scheduler.preemptions
        seen["hits"] += sim.scheduler.hit_tokens
        seen["evictions"] += not fault_odds and max(sim.supervisor.encoded.values(), default=0) > 1
    assert len(+seen) == 5 and seen["answers"] > 250


def test_a_picture_is_encoded_once_whatever_comes_before_it(simulation):
    sim, picture = simulation(), [b"aaaa", b"bbbb"]
    sim.ask([0, picture, 1]), sim.ask([1, 1, picture, picture, 0], n=3)
    sim.run_out()
    sim.ask([2, picture])
    sim.run_out()
    sim.check()
    assert sim.supervisor.encoded == {b"aaaa": 1, b"bbbb": 1} and sim.engine.core.num_encoded_tiles == 2


def test_a_prefix_hit_needs_no_tile_and_no_other_picture_gets_it(simulation):
    sim, first, second = simulation(cache_tokens=8), b"a" * 8, b"b" * 8
    for tile, hit_tokens in ((first, 0), (second, 0), (first, 8)):
        sim.ask([[tile], 1, 1])
        sim.run_out()
        assert sim.scheduler.hit_tokens == hit_tokens
    sim.check()
    assert sim.supervisor.encoded == {first: 1, second: 1}


def test_a_stream_gets_a_step_between_any_two_slices(simulation):
    sim = simulation()
    stream = sim.ask([0], 100)
    picture = sim.ask([[bytes([shade]) * 8 for shade in range(4)], 1])
    sim.run_out(until=lambda: picture.ended)
    order = sim.supervisor.order
    assert order.count(EncodeTile) == 4 * BLOCKS and (EncodeTile, EncodeTile) not in pairwise(order)
    assert len(stream.tokens[0]) >= 4 * BLOCKS


def test_a_small_picture_overtakes_a_large_one_which_is_not_starved(simulation):
    sim = simulation()
    large = sim.ask([[bytes([shade]) * 8 for shade in range(4)], 1])
    for shade in range(10, 30):
        small = sim.ask([[bytes([shade])], 1], 1)
        sim.run_out(until=lambda small=small: small.ended)
        assert shade > 10 or not large.ended
    assert large.ended


def test_a_picture_that_kills_the_ranks_is_blamed_and_another_with_its_tokens_is_served(simulation):
    sim = simulation()
    stream, bad = sim.ask([0], 60), sim.ask([0, [bytes([POISON]) * 4], 1])
    sim.run_out(kills=lambda pixels: POISON in pixels)
    again, other = sim.ask([0, [bytes([POISON]) * 4], 1]), sim.ask([0, [b"aaaa"], 1])
    sim.run_out()
    sim.check()
    assert "brought the model's ranks down" in bad.error.reason and "refused for" in again.error.reason
    assert all(
        api_error_for(each.error).response().headers["x-should-retry"] == "false" for each in (bad, again)
    )
    assert not stream.error and not other.error and sim.supervisor.attributions == {"request": 1}


def test_a_tower_that_fails_on_every_picture_is_not_the_requests_fault(simulation):
    sim, fatal = simulation(), []

    def kills(pixels):
        return pixels and len(fatal) < 8 and not fatal.append(pixels)

    client = sim.ask([0, [b"aaaa"], 1])
    sim.run_out(kills=kills)
    sim.check()
    assert (
        not client.error and fatal[-1] == bytes([GREY]) * 4 and "request" not in sim.supervisor.attributions
    )


def test_a_lost_step_is_repeated_whole_once_its_tiles_are_back(simulation):
    sim = simulation(slice_flops=1000)
    sim.ask([[b"aaa", b"bb"], 1]), sim.ask([[b"cccc"], 0])
    sim.run_out(until=lambda: sim.sent)
    lost = sim.sent[0]
    sim.supervisor.step_timeout.encoder_slice_flops = 1
    sim.fail()
    del sim.sent[:]
    sim.recover()
    sim.run_out()
    sim.check()
    assert len(lost.image_spans) == 3 and sim.sent[0].num_scheduled_tokens == [6, 5]
