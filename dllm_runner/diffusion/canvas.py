"""What every sampler works on: one request's reply, with masks where it is undecided. docs/samplers.md is the guide."""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.inside import Hook, Network, OutOfReachError, Reach
from dllm_runner.diffusion.queries import Conventions, Logits, Propose, Reading, Tokens
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.errors import UserError
from dllm_runner.wording import flag


class Codec(Protocol):
    def encode(self, text: str) -> Tokens: ...

    def decode(self, ids: list[int]) -> str: ...


class Ask(NamedTuple):
    """A forward pass that a sampler wants. A sampler yields one to get its answer, or a list to get a list."""

    positions: list[int]
    tokens: Tokens  # The canvas as the model is to see it.
    block: range | None  # With an approximate cache, the positions to compute afresh. None computes all of them.
    readout: Propose | Logits
    uniforms: np.ndarray | None = None  # [positions, DRAW_LEVELS], for drawing the proposals.
    # For a model with a causal context: where attention stops being causal. By default, at the first position's block.
    causal_until: int | None = None
    is_draft: bool = False
    member: int = 0  # Which canvas of its group asks.
    reach: Reach | None = None


class Commit(NamedTuple):
    step: int
    confidence: float | None  # None for a token that no pass was asked about.
    runners_up: Sequence[tuple[int, float]] = ()


class TakenBack(NamedTuple):
    position: int
    token: int
    committed: int
    step: int


Passes = Generator[Ask | list[Ask], Any, None]
_RUNNERS_UP = 3
_SHORTLIST = 3  # Enough to hold a token that is neither of the two edit tokens.


@lru_cache(maxsize=64)
def _shared(propose: Propose) -> Propose:
    """Returns one shared object for equal readouts, so that the engine can group them by identity, which is fast."""
    return propose


class Canvas:
    """Positions count from 0 at the start of the reply. Negative ones are in the prompt, whose last token is -1."""

    def __init__(
        self,
        prompt: Tokens,
        suffix: Tokens,
        options: Sampling,
        conventions: Conventions,
        seed: int,
        codec: Codec,
        is_settled: Callable[[list[int], int], bool],
        keeps_runners_up: bool = False,
        network: Network | None = None,
        has_cache: bool = False,
    ) -> None:
        """`network` is None if the engine does not call the layers itself. `has_cache` allows asks with `fed`."""
        self.prompt, self.suffix, self.options, self.conventions = prompt, suffix, options, conventions
        self.mask_id, self.encode, self.decode = conventions.mask_id, codec.encode, codec.decode
        self.rng = np.random.default_rng(seed)
        self.step = -1  # The number of the latest pass, from 0.
        self.commits: dict[int, Commit] = {}
        self.taken_back: list[TakenBack] = []
        self.fixed: list[int] = []
        self.is_over = False
        self.eos_ids = conventions.eos_ids
        self.seen: Any = {}  # By depth, what the latest pass's hooks returned. After a list of asks, a list of those.
        self.member = 0  # Its place in its group.
        self._group: list[Canvas] | None = None
        self._network, self._has_cache = network, has_cache
        self.keeps_runners_up = keeps_runners_up
        # By position: the logits that the latest pass returned, and the position's row in them.
        self.latest_logits: dict[int, tuple[Tensor, int]] = {}
        self.grid = conventions.grid(len(prompt), options.block_length)
        self.longest = options.max_new_tokens
        if self.grid and conventions.pads_last_block:
            self.longest = self.grid.stop_of(len(prompt) + self.longest - 1) - len(prompt)
        self._tokens = [self.mask_id] * self.longest
        self._is_settled, self._settled = is_settled, 0
        self._remasking = "low_confidence" if options.adaptive else options.remasking
        eos_ids = conventions.eos_ids if options.logits_eos_inf else ()
        banned_ids = (self.mask_id, *conventions.ids_without_token, *conventions.edit_ids, *eos_ids)
        self.logits_readout = Logits(cfg_scale=options.cfg_scale, banned_ids=banned_ids)
        self._propose = _shared(
            Propose(
                cfg_scale=options.cfg_scale,
                banned_ids=banned_ids,
                delayed_ids=conventions.end_ids if options.confidence_eos_eot_inf else (),
                temperature=options.temperature,
                top_p=options.top_p,
                top_k=options.top_k,
                confidence_after_filters=conventions.confidence_after_filters,
                remasking=self._remasking,
            )
        )

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> Tokens:
        return tuple(self._tokens)

    @property
    def unbroken(self) -> int:
        """The number of tokens before the first mask, up to `max_new_tokens`."""
        tokens = self._tokens
        length = tokens.index(self.mask_id, self._settled) if len(self.commits) < len(tokens) else len(tokens)
        return min(length, self.options.max_new_tokens)

    @property
    def whole(self) -> range:
        """Every position, with those of the prompt and the suffix."""
        return range(-len(self.prompt), len(self._tokens) + len(self.suffix))

    @property
    def group(self) -> list["Canvas"]:
        """The canvases of all the samples of this question, in the order of their repeats."""
        if self._group is None:
            raise UserError("It uses `canvas.group`. Decorate the sampler with `@declare(group=True)`.")
        return list(self._group)

    @staticmethod
    def join(canvases: list["Canvas"]) -> None:
        """Makes a group of these canvases."""
        for member, canvas in enumerate(canvases):
            canvas.member, canvas._group = member, canvases

    @property
    def layers(self) -> int:
        return self._own_network("canvas.layers").layers

    def embed(self, ids: Any) -> Tensor:
        """The input embeddings of one id, or of a list or tensor of them: [..., width] in float32."""
        network, vocabulary = self._own_network("canvas.embed"), self.conventions.vocabulary
        ids = torch.as_tensor(ids)
        if ids.is_floating_point() and ids.numel():
            raise UserError(f"It gave `canvas.embed` {ids.dtype}. Give it token ids, which are integers.")
        ids = ids.long()
        known = ids.clamp(0, vocabulary - 1)
        if ids.is_cpu and not known.equal(ids):
            raise UserError(
                f"It gave `canvas.embed` the id {int(ids[known != ids][0])}, which is not in the vocabulary."
            )
        # On a GPU that check would make the host wait. There an unknown id becomes NaN, which the next pass reports.
        vectors = network.embed(known)
        return vectors if ids.is_cpu else vectors.where((known == ids).to(vectors.device)[..., None], math.nan)

    def blocks(self) -> list[range]:
        size = self.options.block_length
        first = self.grid.stop_of(len(self.prompt)) - len(self.prompt) - size if self.grid else 0
        return [range(max(start, 0), min(start + size, len(self))) for start in range(first, len(self), size)]

    def masks(self, among: Iterable[int] | None = None) -> list[int]:
        return list(filterfalse(self.commits.__contains__, range(len(self)) if among is None else among))

    def ask_logits(
        self,
        positions: Iterable[int],
        block: range | None = None,
        tokens: Iterable[int] | None = None,
        *,
        hooks: Mapping[int, Hook] | None = None,
        fed: Iterable[int] | None = None,
        without: Iterable[int] | None = None,
    ) -> Ask:
        """Asks for logits, as [positions, vocabulary] in float32. With `tokens`, the model sees those instead.

        hooks: by depth, a function to call with the `Layer` after that many layers. Its result goes to `seen`.
        fed: compute only these positions and the asked rows. The other keys and values come from the cache.
        without: positions that are neither fed nor attended to.
        """
        shown = self.tokens if tokens is None else tuple(map(self._checked_token, tokens))
        positions, reach = self._checked_positions(positions, shown), self._reach(hooks, fed, without, shown)
        return Ask(positions, shown, block, self.logits_readout, member=self.member, reach=reach)

    def ask_proposals(
        self,
        positions: Iterable[int],
        block: range | None = None,
        *,
        greedy: bool = False,
        hooks: Mapping[int, Hook] | None = None,
        fed: Iterable[int] | None = None,
        without: Iterable[int] | None = None,
    ) -> Ask:
        """Asks for what `propose` would make of the logits. This is faster, since all requests are read together."""
        shown = tuple(self._tokens)
        positions, reach = self._checked_positions(positions, shown), self._reach(hooks, fed, without, shown)
        kind, uniforms = (self._propose_greedily, None) if greedy else (self._propose, self._uniforms(len(positions)))
        return Ask(positions, shown, block, kind, uniforms, None, False, self.member, reach)

    def check_reach(self, keyword: str) -> None:
        """Refuses `hooks`, `fed` or `without` where the model or the options rule it out."""
        self._own_network(keyword)
        if self.grid and keyword != "hooks":
            raise OutOfReachError(
                f"It uses `{keyword}`, which needs full attention. A block-causal model caches its finished blocks "
                "itself, and takes only `hooks`. Choose a model such as LLaDA or Dream."
            )
        if self.options.cfg_scale:
            raise OutOfReachError(
                f"It uses `{keyword}`, which rules out guidance. {flag('cfg_scale', 0, verb='Pass')}."
            )
        if self.options.cache != "none":
            raise OutOfReachError(
                f"It uses `{keyword}`, which rules out the {self.options.cache} cache. "
                f"{flag('cache', 'none', verb='Pass')}."
            )

    def ask_shortlists(self, block: range) -> Ask:
        """Asks for the `Shortlists` of a whole block. No other pass proposes the family's edit tokens."""
        return self.ask_proposals(block, block)._replace(readout=self._propose_with_edits)

    def ask_next(self, position: int, drafts: Sequence[int] = ()) -> Ask:
        """Asks a causal pass to propose the token at `position`, and then the token that follows each draft.

        Each position has its own random numbers, so a sampled reply does not depend on what was drafted.
        """
        stop = position + len(drafts) + 1
        uniforms = None if self._uniforms_by_position is None else self._uniforms_by_position[position:stop]
        shown = (*self._tokens[:position], *drafts)
        return Ask(list(range(position, stop)), shown, None, self._propose, uniforms, stop - 1, member=self.member)

    def ask_drafts(self, masks: range) -> Ask:
        """Asks for greedy proposals for the masks, in a block that starts at the token before them."""
        shown = tuple(self._tokens[: masks.start - 1 + self.options.block_length])
        return Ask(list(masks), shown, None, self._propose_greedily, None, masks.start - 1, True, self.member)

    def propose(self, logits: Tensor) -> Reading:
        """Each row's token, its probability and its rank score, by the temperature, filters and `remasking`."""
        return self.propose_with(logits, logits.new_zeros(len(logits)))[0]

    def propose_with(self, logits: Tensor, values: Tensor) -> tuple[Reading, list[float]]:
        """The proposals, and `values` (one for each row) as a list. Fetching both together saves a wait for the GPU."""
        uniforms = self._uniforms(len(logits))
        operands = None if uniforms is None else torch.from_numpy(uniforms).to(logits.device, non_blocking=True)
        columns = *readout.propose(logits.clone(), self._propose, operands), values
        tokens, probabilities, scores, fetched = torch.stack([column.double() for column in columns]).tolist()
        return Reading(list(map(int, tokens)), probabilities, scores), fetched

    def rank(self, proposals: Reading) -> list[int]:
        """The indices of the proposals, best first. Ties go to the leftmost."""
        scores = proposals.scores
        if self._remasking == "random":  # A delayed token keeps its score of minus infinity.
            scores = [score if score == -math.inf else self.rng.random() for score in scores]
        return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)

    def commit_best(self, positions: Sequence[int], proposals: Reading, count: int) -> None:
        is_simple = count == 1 and positions and self._remasking != "random"  # The usual step, which needs no sort.
        for index in [proposals.scores.index(max(proposals.scores))] if is_simple else self.rank(proposals)[:count]:
            self.commit(positions[index], proposals.tokens[index], proposals.probabilities[index])

    def commit(self, position: int, token: int, confidence: float | None = None) -> None:
        """Sets the token at one position. Committing the mask's id takes back the token that is there."""
        position, token = int(position), self._checked_token(token)
        if not 0 <= position < len(self._tokens):
            raise self._outside([position], len(self._tokens))
        if token == self._tokens[position]:
            return
        if earlier := self.commits.get(position):  # Only a committed position can be settled.
            self._check_unsettled(position)
            del self.commits[position]
            self.taken_back.append(TakenBack(position, self._tokens[position], earlier.step, self.step))
        self._tokens[position] = token
        if token != self.mask_id:
            self.commits[position] = self._record(position, token, confidence)

    def fix(self, position: int, token: int) -> None:
        """Commits a token that is given and not predicted. Guidance masks it along with the prompt."""
        self.commit(position, token)
        self.commits[position] = Commit(-1, None)
        self.fixed.append(position)

    def insert_masks(self, position: int, count: int) -> None:
        """Grows the canvas. It cannot outgrow `max_new_tokens`, so shorten it with `truncate` first."""
        self._check_unsettled(position)
        if not (position <= len(self) and 0 <= count <= self.longest - len(self)):
            raise UserError(
                f"It cannot insert {count} masks at position {position} of a canvas of {len(self)}, which can grow to "
                f"{self.longest}. Start with a shorter one by `truncate`, or raise {flag('max_new_tokens')}."
            )
        self._tokens[position:position] = [self.mask_id] * count
        self.commits = {at + count * (at >= position): commit for at, commit in self.commits.items()}
        self.taken_back = [
            item._replace(position=item.position + count * (item.position >= position)) for item in self.taken_back
        ]
        self.fixed = [at + count * (at >= position) for at in self.fixed]
        self.latest_logits = {at + count * (at >= position): row for at, row in self.latest_logits.items()}

    def truncate(self, length: int) -> None:
        self._check_unsettled(length)
        del self._tokens[length:]
        self.commits = {position: commit for position, commit in self.commits.items() if position < length}
        self.taken_back = [item for item in self.taken_back if item.position < length]

    def settle(self, stop: int | None = None) -> None:
        """Promises that the tokens before the first mask, up to `stop`, will not change.

        If those tokens already decide the reply, as an end token does, the request ends.
        """
        if self._settled not in self.commits:  # The first mask has not moved, as after most steps.
            return
        length = self.unbroken if stop is None else min(stop, self.unbroken)
        if length > self._settled:
            checked, self._settled = self._settled, length
            self.is_over |= length == self.options.max_new_tokens or self._is_settled(self._tokens[:length], checked)

    def finish(self) -> None:
        """Ends the request. The reply is what stands before the first mask."""
        self.is_over = True

    def _record(self, position: int, token: int, confidence: float | None) -> Commit:
        if position not in self.latest_logits or not (confidence is None or self.keeps_runners_up):
            return Commit(max(self.step, 0), confidence)
        logits, row = self.latest_logits[position]
        probabilities = logits[row].softmax(-1)
        confidence = float(probabilities[token]) if confidence is None else confidence
        if not self.keeps_runners_up:
            return Commit(self.step, confidence)
        values, ids = probabilities.topk(_RUNNERS_UP + 1)
        others = [pair for pair in zip(ids.tolist(), values.tolist(), strict=True) if pair[0] != token]
        return Commit(self.step, confidence, others[:_RUNNERS_UP])

    @cached_property
    def _propose_greedily(self) -> Propose:
        return _shared(replace(self._propose, temperature=0))

    @cached_property
    def _propose_with_edits(self) -> Propose:
        banned_ids = tuple(token for token in self._propose.banned_ids if token not in self.conventions.edit_ids)
        return _shared(replace(self._propose, banned_ids=banned_ids, shortlist=_SHORTLIST))

    @cached_property
    def _uniforms_by_position(self) -> np.ndarray | None:
        return self._uniforms(self.longest)

    def _uniforms(self, rows: int) -> np.ndarray | None:
        return self.rng.random((rows, readout.DRAW_LEVELS)) if self.options.temperature > 0 else None

    def _checked_positions(self, positions: Iterable[int], tokens: Sequence[int]) -> list[int]:
        positions = list(map(int, positions))
        first, stop = -len(self.prompt), len(tokens) + len(self.suffix)
        if not positions or min(positions) < first or max(positions) >= stop or len(tokens) > self.longest:
            raise self._outside(positions, len(tokens))
        return positions

    def _own_network(self, name: str) -> Network:
        if self._network is None:
            raise OutOfReachError(
                f"It uses `{name}`, and this model runs as a whole, so its layers are out of reach. "
                "Choose a Llama-like model, such as LLaDA or Dream."
            )
        return self._network

    def _reach(
        self, hooks: Mapping[int, Hook] | None, fed: Iterable[int] | None, without: Iterable[int] | None, shown: Tokens
    ) -> Reach | None:
        if hooks is None and fed is None and without is None:
            return None
        for keyword, value in {"hooks": hooks, "fed": fed, "without": without}.items():
            if value is not None:
                self.check_reach(keyword)
        if fed is not None and not self._has_cache:
            raise OutOfReachError("It uses `fed`. Decorate the sampler with `@declare(cache=True)`.")
        reach = Reach(
            {} if hooks is None else self._checked_hooks(hooks),
            None if fed is None else self._within_whole("fed", fed, shown),
            [] if without is None else self._within_whole("without", without, shown),
        )
        return reach if reach.hooks or reach.without or fed is not None else None

    def _checked_hooks(self, hooks: Mapping[int, Hook]) -> dict[int, Hook]:
        depths = range(self.layers + 1)
        if not (isinstance(hooks, Mapping) and all(at in depths and callable(hooks[at]) for at in hooks)):
            raise UserError(
                f"Its `hooks` are {hooks!r:.120}. Give a dict of functions, whose keys are depths from 0 to "
                f"{self.layers}."
            )
        return {int(depth): hook for depth, hook in hooks.items()}

    def _within_whole(self, keyword: str, positions: Iterable[int], shown: Tokens) -> list[int]:
        positions, whole = list(map(int, positions)), range(-len(self.prompt), len(shown) + len(self.suffix))
        for position in (min(positions), max(positions)) if positions else ():
            if position not in whole:
                raise UserError(
                    f"Its `{keyword}` names position {position}. Name only those of `canvas.whole`, which runs from "
                    f"{whole.start} to {whole.stop - 1}."
                )
        return positions

    def _outside(self, positions: list[int], length: int) -> UserError:
        return UserError(
            f"It names the positions {positions} in a canvas of {length}. Name at least one, inside a canvas "
            f"of at most {self.longest}."
        )

    def _checked_token(self, token: int) -> int:
        conventions, token = self.conventions, int(token)
        if token != self.mask_id and (not 0 <= token < conventions.vocabulary or token in conventions.unspoken):
            raise UserError(
                f"It gave the id {token}, which is not in the vocabulary. Choose among the ids whose logits are finite."
            )
        return token

    def _check_unsettled(self, position: int) -> None:
        if position < self._settled:
            raise UserError(
                f"It changed position {position}, though the first {self._settled} were settled. "
                "Settle only what will stay, or a request that stops early gets another reply."
            )
