"""The host's description of the sequence in each slot. It is written once, so that a round only copies rows."""

from collections.abc import Iterable

from specjax.engine.runner import transfers
from specjax.engine.runner.encoder_cache import image_table
from specjax.engine.runner.layout import Buffer
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.reply_ring import salt_tag
from specjax.engine.scheduler.sequence import Sequence
from specjax.models.decoder import adapter_id
from specjax.noise import seed_words

_MAX_POSITION = 2**31 - 1


class SlotTable:
    """Two buffers with a row for each slot of each rank: one of `Batch`, and one of `SamplingMetadata`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        count = plan.ranks * plan.pool.slots
        self.batch_layout = transfers.batch_layout(plan.pool)
        self._batch_rows = self.batch_layout.blank(count)
        self._batch = self.batch_layout.view(self._batch_rows)
        self._batch_owners: list[Sequence | None] = [None] * count

        self.metadata_layout = transfers.metadata_layout(plan)
        self._metadata_rows = self.metadata_layout.blank(count)
        self._metadata = self.metadata_layout.view(self._metadata_rows)
        self._metadata_owners: list[Sequence | None] = [None] * count

    def batch_rows(self, sequences: Iterable[Sequence]) -> Buffer:
        indices = []
        for seq in sequences:
            index = self._index(seq)
            if self._batch_owners[index] is not seq:  # a new sequence has taken the slot
                self._batch_owners[index] = seq
                self._write_request(index, seq)
            self._write_new_pages(index, seq)
            indices.append(index)
        return self._batch_rows[indices]

    def metadata_rows(self, sequences: Iterable[Sequence]) -> Buffer:
        indices = []
        for seq in sequences:
            index = self._index(seq)
            if self._metadata_owners[index] is not seq:
                self._metadata_owners[index] = seq
                self._write_metadata(index, seq)
            indices.append(index)
        return self._metadata_rows[indices]

    def _index(self, seq: Sequence) -> int:
        return seq.rank * self._plan.pool.slots + seq.slot

    def _write_request(self, index: int, seq: Sequence) -> None:
        request = seq.request
        params = request.params
        batch = self._batch
        batch.slots[index] = seq.slot
        batch.limits[index] = request.limit
        stop_ids = list(request.stop_ids)[: transfers.DEVICE_STOPS]
        batch.stop_ids[index] = -1
        batch.stop_ids[index, : len(stop_ids)] = stop_ids
        batch.sampling.temperature[index] = 0 if params.greedy else params.temperature
        batch.sampling.top_k[index] = max(params.top_k, 0)
        batch.sampling.top_p[index] = params.top_p
        batch.sampling.min_p[index] = params.min_p
        batch.sampling.seeds[index] = seed_words(request.seed, request.choice)
        if batch.salt_tags is not None:
            batch.salt_tags[index] = salt_tag(params.cache_salt)
        if batch.adapters is not None:
            batch.adapters[index] = adapter_id(self._plan.adapter_names, params.lora_path)
        if batch.images is not None:
            batch.images[index] = image_table(request, self._plan.pool.images)

    def _write_new_pages(self, index: int, seq: Sequence) -> None:
        known = seq.num_described_pages
        if known < len(seq.pages):
            self._batch.page_table[index, known : len(seq.pages)] = seq.pages[known:]
            seq.num_described_pages = len(seq.pages)
        if seq.window:
            start, entries = seq.window.take_changes()
            self._batch.window_table[index, start : start + len(entries)] = entries

    def _write_metadata(self, index: int, seq: Sequence) -> None:
        request = seq.request
        params = request.params
        metadata = self._metadata
        self._metadata_rows[index] = self.metadata_layout.blank(1)
        metadata.prompt_lengths[index] = len(request.prompt)
        metadata.frequency_penalty[index] = params.frequency_penalty
        metadata.presence_penalty[index] = params.presence_penalty
        metadata.repetition_penalty[index] = params.repetition_penalty
        metadata.bias_ids[index, : len(params.logit_bias)] = list(params.logit_bias)
        metadata.biases[index, : len(params.logit_bias)] = list(params.logit_bias.values())
        if params.min_new_tokens:
            metadata.barred_ids[index, : len(request.stop_ids)] = list(request.stop_ids)
            metadata.barred_until[index] = min(len(request.prompt) + params.min_new_tokens, _MAX_POSITION)
        metadata.has_grammar[index] = request.grammar is not None
        for processor, name in enumerate(self._plan.processor_names):
            if name in params.custom_params:
                arguments = params.custom_params[name]
                metadata.uses_processor[index, processor] = True
                metadata.processor_arguments[index, processor, : len(arguments)] = arguments
        metadata.wants_logprobs[index] = params.return_logprob
        metadata.original_logprobs[index] = request.original_logprobs
        metadata.logprob_ids[index, : len(params.token_ids_logprob)] = params.token_ids_logprob
