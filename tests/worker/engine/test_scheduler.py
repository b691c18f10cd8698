"""Seeded property tests. A toy model stands in for the decoder, so that every slot can be checked."""

import random

import pytest

from intarsia_worker.engine.block_pool import BlockPool
from intarsia_worker.engine.scheduler import BACKGROUND_PATIENCE_STEPS, Scheduler
from intarsia_worker.engine.sequence import Sequence, Slot
from intarsia_worker.engine.state_slots import QUESTION_TOKENS
from intarsia_worker.engine.stepper import CPU_SNAPSHOTS

BLOCK = 4


class Simulation:
    """Each KV slot and state slot holds the whole prefix that made it, so a wrong one is seen at once."""

    def __init__(self, num_blocks=24, max_sequences=4, max_step_tokens=16, num_states=0):
        self.pool = BlockPool(num_blocks)
        self.state_pool = BlockPool(num_states) if num_states else None
        self.scheduler = Scheduler(
            self.pool, BLOCK, max_sequences, max_step_tokens, max(1, max_sequences // 4), self.state_pool
        )
        self.states = {None: ()}
        self.limits = max_sequences, max_step_tokens
        self.kv = {}
        self.final_lengths = {}

    def add(self, tokens, new_tokens, **options):
        sequence = Sequence(list(tokens), **options)
        self.final_lengths[sequence] = len(tokens) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.final_lengths[sequence]
        self.scheduler.remove(sequence)

    def step(self, prefill_budget=1000):
        chunks = self.scheduler.schedule(prefill_budget)
        assert len(chunks) <= self.limits[0]
        assert sum(chunk.end - chunk.begin for chunk in chunks) <= self.limits[1]
        for chunk in chunks:
            sequence = chunk.sequence
            assert chunk.begin == sequence.num_computed_tokens < chunk.end
            assert all(slot.is_ready for slot in sequence.slots_between(chunk.begin, chunk.end))
            inputs = inputs_of(sequence)
            for index in range(chunk.begin, chunk.end):
                self.kv[place(sequence, index)] = inputs[: index + 1]
        for chunk in chunks:
            sequence, inputs = chunk.sequence, inputs_of(chunk.sequence)
            assert all(self.kv[place(sequence, i)] == inputs[: i + 1] for i in range(chunk.end))
        if self.state_pool:
            self._recur(chunks)
        for chunk in chunks:
            self._update(chunk)
        if self.state_pool:
            slots = {sequence.state_slot for sequence in self.final_lengths} - {None}
            assert len(slots) + self.state_pool.num_free == self.state_pool.num_blocks
        held = {block for sequence in self.final_lengths for block in sequence.block_ids}
        assert len(held) + self.pool.num_free == self.pool.num_blocks
        return chunks

    def _recur(self, chunks):
        """A runner takes sequences in any order, so none may touch a slot that another writes."""
        written = [slot for chunk in chunks for slot in chunk.sequence.state_saves.values()]
        assert len(set(written)) == len(written)
        for chunk in chunks:
            source, saves = chunk.sequence.state_slot, chunk.sequence.state_saves
            inputs = inputs_of(chunk.sequence)
            assert source not in written or source in saves.values()
            assert self.states[source] == inputs[: chunk.begin]
            assert saves and all(chunk.begin < count <= chunk.end for count in saves)
            self.states |= {slot: inputs[:count] for count, slot in saves.items()}

    def _update(self, chunk):
        sequence = chunk.sequence
        for guess in [*sequence.draft, None][: chunk.num_logits]:
            sequence.token_ids.append(len(sequence.token_ids) % 2)
            if sequence.token_ids[-1] != guess:
                break
        sequence.has_sampled |= bool(chunk.num_logits)
        self.scheduler.advance(sequence, len(sequence.token_ids) - 1 if chunk.num_logits else chunk.end)
        if len(sequence.token_ids) >= self.final_lengths[sequence]:
            self.remove(sequence)

    def steps_until(self, condition, prefill_budget=1000):
        for steps in range(5000):
            if condition():
                return steps
            self.step(prefill_budget)
        raise AssertionError("a sequence starved")

    def add_choices(self, count, tokens, new_tokens):
        request = object()
        return [self.add(tokens, new_tokens, request=request) for _ in range(count)]

    def finish(self, max_steps=5000):
        for _ in range(max_steps):
            if not self.final_lengths:
                return
            assert self.step(), "work remains, but nothing was scheduled"
        raise AssertionError("a sequence starved")


def place(sequence, index):
    return sequence.block_ids[index // BLOCK], index % BLOCK


def inputs_of(sequence):
    inputs = [*sequence.token_ids, *sequence.draft]
    for slot in sequence.slots:
        inputs[slot.position : slot.end] = [(slot.content_key, row) for row in range(slot.rows)]
    return (*inputs,)


def add_random(simulation, rng):
    tokens = [0] * rng.randint(0, 20) + [rng.randrange(2) for _ in range(rng.randint(1, 10))]
    slots = [Slot(rng.choice([1, 9]), 7, rng.choice("ab"))] if len(tokens) > 16 else []
    options = {"slots": slots, "is_live": rng.random() < 0.7, "request": object()}
    options["keeps_answer"] = rng.random() < 0.5
    for _ in range(rng.choice([1, 1, 1, 5])):
        simulation.add(tokens, rng.randint(1, 12), **options)


@pytest.mark.parametrize("num_states", [0, 1, 3, 20])
@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_finishes_with_the_right_kv_and_state_and_leaks_neither(seed, num_states):
    rng = random.Random(seed)
    limits = rng.choice([12, 16, 64]), rng.choice([1, 3, 8]), rng.choice([1, 5, 32])
    simulation = Simulation(*limits, num_states)
    for _ in range(150):
        if rng.random() < 0.2:
            add_random(simulation, rng)
        for sequence in list(simulation.final_lengths):
            sequence.draft = [rng.randrange(2) for _ in range(rng.randint(0, 3) * sequence.is_decoding)]
            for slot in sequence.slots:
                slot.is_ready |= rng.random() < 0.1
            if rng.random() < 0.005:
                simulation.remove(sequence)
        simulation.step(rng.choice([2, 1000]))
    for sequence in simulation.final_lengths:
        sequence.draft = []
        for slot in sequence.slots:
            slot.is_ready = True
    simulation.finish()
    assert not simulation.scheduler._choices
    for pool in filter(None, (simulation.pool, simulation.state_pool)):
        assert sorted(pool.allocate(pool.num_blocks)) == list(range(pool.num_blocks))


@pytest.mark.parametrize("num_states", [0, 2])
@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_request_that_needs_the_whole_pool_is_not_starved_by_endless_short_ones(seed, is_live, num_states):
    rng, simulation = random.Random(seed), Simulation(num_blocks=16, num_states=num_states)
    for step in range(40 * BACKGROUND_PATIENCE_STEPS):
        while len(simulation.final_lengths) < 8:
            simulation.add([rng.randrange(99) for _ in range(6)], rng.randint(1, 6))
        if step == 10:
            large = simulation.add(range(56), 8, is_live=is_live)
        simulation.step()
        if step > 10 and large not in simulation.final_lengths:
            break
    assert len(large.token_ids) == 64


def test_streams_decode_in_every_step_of_a_long_prefill():
    simulation = Simulation(num_blocks=64)
    stream = simulation.add([500, 501], 50)
    simulation.step()
    prompt = simulation.add(range(100), 2)
    for _ in range(9):
        assert [(c.sequence, c.end - c.begin) for c in simulation.step(10)] == [(stream, 1), (prompt, 10)]


def test_live_work_goes_before_batch_work_that_came_first():
    simulation = Simulation()
    simulation.add(range(40), 1, is_live=False)
    live = simulation.add(range(1, 41), 1)
    assert [chunk.sequence for chunk in simulation.step()] == [live]


def test_a_sequence_that_awaits_an_image_holds_no_slot_and_loses_its_blocks_first():
    simulation = Simulation(num_blocks=8, max_sequences=1)
    waiting = simulation.add(range(24), 1, slots=[Slot(12, 8, "image")])
    assert [(chunk.begin, chunk.end) for chunk in simulation.step()] == [(0, 12)]
    later = simulation.add(range(50, 66), 1)
    assert [chunk.sequence for chunk in simulation.step()] == [later]
    assert waiting.block_ids == []


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    simulation = Simulation(max_step_tokens=100)
    sequences = [simulation.add([*range(16), 100 + index], 2) for index in range(3)]
    simulation.finish()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 16, 16]


@pytest.mark.parametrize(
    ("change", "cached"),
    [({}, 16), ({"slots": [Slot(6, 8, "other", True)]}, 4), ({"salt": b"other frequencies"}, 0)],
)
def test_a_prefix_hit_stops_at_other_content(change, cached):
    simulation, first = Simulation(), {"slots": [Slot(6, 8, "image", True)]}
    simulation.add([7] * 20, 1, **first)
    simulation.finish()
    second = simulation.add([7] * 20, 1, **first | change)
    simulation.finish()
    assert second.num_cached_tokens == cached


def test_sequences_that_await_images_do_not_preempt_each_other_for_ever():
    simulation = Simulation(num_blocks=8, max_step_tokens=100)
    slots = [Slot(20, 8, "first"), Slot(20, 8, "second")]
    for start, slot in enumerate(slots):
        simulation.add(range(start, start + 30), 1, slots=[slot])
    assert [bool(simulation.step()) for _ in range(3)] == [True, False, False]
    for slot in slots:
        slot.is_ready = True
    simulation.finish()


def test_a_draft_is_cut_short_instead_of_preempting():
    simulation = Simulation(num_blocks=3)
    first, second = simulation.add([5, 6], 9), simulation.add(range(5), 9)
    simulation.step()
    first.draft = [1, 0, 1]
    assert [(chunk.sequence, chunk.end) for chunk in simulation.step()] == [(first, 4), (second, 6)]


@pytest.mark.parametrize("seed", range(10))
def test_many_choices_leave_a_later_request_a_token_in_every_step(seed):
    rng = random.Random(seed)
    # With 20 blocks, the choices also fill the pool.
    simulation = Simulation(rng.choice([20, 200]), max_sequences=8)
    simulation.add_choices(rng.randint(8, 20), range(rng.randint(1, 6)), 20)
    for _ in range(rng.randint(0, 12)):
        simulation.step()
    assert simulation.scheduler.has_room(is_live=True)
    later = simulation.add([50, 51], 5)
    assert simulation.steps_until(lambda: later not in simulation.final_lengths) == 5
    simulation.finish()


def test_many_choices_finish_under_endless_single_requests():
    simulation = Simulation(num_blocks=200, max_sequences=8)
    choices = simulation.add_choices(12, [1, 2], 6)
    for _ in range(6 * 6):  # two at a time
        while len(simulation.final_lengths) < 30:
            simulation.add([3], 4)
        simulation.step()
    assert [len(choice.token_ids) for choice in choices] == [8] * 12


@pytest.mark.parametrize("seed", range(10))
def test_short_prompts_pass_a_long_one_which_keeps_half_of_the_budget(seed):
    rng, simulation = random.Random(seed), Simulation(num_blocks=400, max_sequences=8, max_step_tokens=48)
    budget, long = rng.choice([16, 32]), simulation.add(range(400), 1)
    while long.num_computed_tokens < 300:
        short = [simulation.add([rng.randrange(500, 999)] * rng.randint(1, 4), 1) for _ in range(2)]
        before = long.num_computed_tokens
        simulation.step(budget)
        assert all(sequence.has_sampled for sequence in short)
        assert long.num_computed_tokens - before >= budget // 2


def test_a_long_prompt_is_not_starved_by_endless_short_ones():
    simulation = Simulation(num_blocks=400, max_sequences=8)
    long = simulation.add(range(160), 1)
    for step in range(20):
        for number in range(3):
            simulation.add([1000 + 3 * step + number] * 5, 1)
        simulation.step()
    assert long.has_sampled


@pytest.mark.parametrize("num_states", [0, 8])
def test_a_follow_up_counts_as_short_when_its_beginning_is_cached(num_states):
    simulation = Simulation(num_blocks=200, max_step_tokens=24, num_states=num_states)
    simulation.add(range(500, 700), 1)
    simulation.finish()
    simulation.add(range(200), 1)
    follow_up = simulation.add([*range(500, 700), 1, 2, 3], 1)
    assert simulation.steps_until(lambda: follow_up.has_sampled) == 1


@pytest.mark.parametrize(("length", "is_live"), [(60, True), (4, False)])
def test_neither_a_prompt_of_like_length_nor_batch_work_passes(length, is_live):
    simulation = Simulation(num_blocks=200)
    first = simulation.add(range(96), 1)
    simulation.add(range(100, 100 + length), 1, is_live=is_live)
    assert simulation.steps_until(lambda: first.has_sampled) == 6


def cached_tokens_in_turn(prompts, num_states=8, **options):
    simulation, cached = Simulation(num_blocks=600, max_step_tokens=50, num_states=num_states), []
    for tokens in prompts:
        sequence = simulation.add(tokens, 9, **options)
        simulation.finish()
        cached.append(sequence.num_cached_tokens)
    return cached


@pytest.mark.parametrize("num_states", [2, 8])
def test_another_question_goes_on_from_the_end_of_the_last_image(num_states):
    slots = [Slot(2, 20, "one", True), Slot(24, 17, "two", True)]
    prompts = [[7] * 41 + [question] * 6 for question in range(3)]
    assert cached_tokens_in_turn(prompts, num_states, slots=slots) == [0, 40, 40]


def test_a_next_turn_goes_on_from_just_before_the_thought_that_its_template_dropped():
    opening, first = [900, 901, 902, 903], list(range(41))
    second = [*first, *range(100, 130)]
    prompts = [first + opening, second + opening, [*second, 5, 6, *opening]]
    assert cached_tokens_in_turn(prompts) == [0, 36, 64]


def cached_tokens_without_a_model(scheduler, tokens, answer, slots=()):
    """For prompts too long for the toy model."""
    scheduler.add(sequence := Sequence(list(tokens), list(slots)))
    for token in answer:
        while not (chunk := scheduler.schedule(1000)[0]).num_logits:
            scheduler.advance(sequence, chunk.end)
        sequence.token_ids.append(token)
        sequence.has_sampled = True
        scheduler.advance(sequence, chunk.end)
    scheduler.remove(sequence)
    return sequence.num_cached_tokens


def cpu_scheduler(cached_tokens):
    pool, states = BlockPool(9000, cached_tokens // 16), BlockPool(128, CPU_SNAPSHOTS)
    return Scheduler(pool, 16, 64, 1000, 16, states)


def test_eight_chats_that_take_turns_keep_their_prefixes():
    scheduler, chats = cpu_scheduler(16384), [[user] * 320 for user in range(8)]
    for turn in range(4):
        for chat in chats:
            cached = cached_tokens_without_a_model(scheduler, chat, [99])
            assert cached == (turn and len(chat) - 320 - 16)
            chat += [50 + turn] * 320


def test_thoughts_which_no_snapshot_follows_push_no_prompt_out_of_the_cache():
    scheduler = cpu_scheduler(512)
    cached = [cached_tokens_without_a_model(scheduler, [user] * 100, [99] * 400) for user in (1, 2, 3, 1)]
    assert cached == [0, 0, 0, 80]


def test_an_images_snapshot_outlasts_a_long_run_of_tool_calls():
    """The next question parts from them all, since its template drops their thoughts."""
    scheduler, slots = cpu_scheduler(16384), [Slot(4, 320, "photo", True)]
    question = [7] * 324 + [8] * 40
    for calls in range(CPU_SNAPSHOTS):
        cached_tokens_without_a_model(scheduler, question + [9] * 300 * calls, [9], slots)
    assert cached_tokens_without_a_model(scheduler, question + [10] * 40, [9], slots) == 320


def test_questions_about_one_long_text_go_on_from_near_its_end_and_then_from_where_they_part():
    prompts = [[*range(600), *[question] * 40] for question in range(3)]
    assert cached_tokens_in_turn(prompts) == [0, 640 - QUESTION_TOKENS, 600]


@pytest.mark.parametrize("num_states", [3, 8])
def test_a_kept_answer_is_not_computed_again_and_leaves_one_snapshot(num_states):
    simulation = Simulation(num_blocks=200, num_states=num_states)
    first = simulation.add(range(20), 43, keeps_answer=True)
    simulation.finish()
    assert len(simulation.state_pool._evictable) == 2  # the other is the prompt's
    following = simulation.add([*first.token_ids, 7, 8, 9], 1)
    simulation.finish()
    assert following.num_cached_tokens == 60


def test_choices_wait_for_the_first_ones_snapshot():
    simulation = Simulation(num_blocks=200, max_sequences=16, max_step_tokens=64, num_states=8)
    choices = simulation.add_choices(4, range(100), 3)
    simulation.finish()
    assert [choice.num_cached_tokens for choice in choices] == [0, 92, 92, 92]


def test_prompts_that_arrive_together_compute_a_shared_beginning_twice_at_most():
    simulation = Simulation(num_blocks=200, max_sequences=16, max_step_tokens=500, num_states=16)
    sequences = [simulation.add([*range(40), *[index] * 30], 2) for index in range(5)]
    simulation.finish()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 0, 40, 40, 40]


def test_accepted_drafts_are_repeated_once_and_the_stream_goes_on_drafting():
    simulation = Simulation(num_states=1)
    stream = simulation.add([5, 6], 20)
    simulation.step()
    spans = []
    for draft in ([1, 0, 0], [0, 1], [0], []):
        assert stream.is_decoding
        stream.draft = draft
        spans += [(chunk.begin, chunk.end) for chunk in simulation.step(0)]
    assert spans == [(2, 6), (3, 8), (6, 10), (9, 10)]


def test_a_snapshot_never_takes_a_slot_that_a_sequence_needs():
    simulation = Simulation(num_blocks=200, max_step_tokens=200, num_states=3)
    for start in range(3):
        simulation.add(range(start, start + 30), 5)
    assert [len(simulation.step()) for _ in range(5)] == [3] * 5
