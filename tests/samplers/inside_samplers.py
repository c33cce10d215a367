"""Samplers that reach inside the network, as a user's file has them."""

import random

import numpy as np
import torch

from dllm_runner.samplers import declare


def shaken(canvas):
    """Its replies turn on every generator that a hook can reach, on what its hooks return, and on their steering."""

    def shake(layer):
        scale = random.random() + np.random.rand() + canvas.rng.random()
        layer.hidden += scale * layer.hidden.std() * torch.randn(layer.hidden.shape, device=layer.hidden.device)

    for block in canvas.blocks():
        while masks := canvas.masks(block):

            def spread(layer, masks=masks):
                layer.hidden = layer.hidden * 0.5 + canvas.embed(canvas.mask_id).to(layer.hidden.device)
                return layer.attention(masks).amax(-1).mean(0)

            proposals = yield canvas.ask_proposals(masks, hooks={0: shake, 1: shake, canvas.layers: spread})
            for index in canvas.seen[canvas.layers].argsort()[:2].tolist():
                canvas.commit(masks[index], proposals.tokens[index])


@declare(cache=True)
def nearby(canvas, reach=2):
    for block in canvas.blocks():
        fed, far = canvas.whole, range(block.stop + reach, len(canvas))
        while masks := canvas.masks(block):
            proposals = yield canvas.ask_proposals(masks, fed=fed, without=far)
            canvas.commit_best(masks, proposals, 2)
            fed = [-1, *canvas.masks(block)]


@declare(group=True)
def diverse(canvas):
    """The samples go in step, and each is pushed away from the tokens that the earlier ones took."""
    for block in canvas.blocks():
        while masks := canvas.masks(block):
            answers = yield [sample.ask_logits(masks, block) for sample in canvas.group]
            for sample, logits in zip(canvas.group, answers, strict=True):
                for position, row in zip(masks[:2], logits, strict=False):
                    for other in canvas.group:
                        row[other.tokens[position]] = -torch.inf
                    sample.commit(position, sample.propose(row[None]).tokens[0])


@declare(group=True, cache=True)
def cached_in_turn(canvas):
    for sample in canvas.group:
        yield from nearby(sample)


@declare(cache=True)
def dual(canvas):
    for block in canvas.blocks():
        fed = canvas.whole
        while masks := canvas.masks(block):
            canvas.commit_best(masks, (yield canvas.ask_proposals(masks, fed=fed)), 1)
            canvas.settle()
            fed = block


def hoarding(canvas, hooks_at_once):
    for position in range(len(canvas)):
        hooks = {1: lambda _: {"maps": [torch.zeros(250)[:1]]}} if position or hooks_at_once else {}
        canvas.commit(position, (yield canvas.ask_proposals([position], hooks=hooks)).tokens[0])


@declare(group=True)
def in_step(canvas):
    for block in canvas.blocks():
        while canvas.masks(block):
            answers = yield [sample.ask_proposals(sample.masks(block), block) for sample in canvas.group]
            for sample, proposals in zip(canvas.group, answers, strict=True):
                sample.commit_best(sample.masks(block), proposals, 1)


def late(canvas, prunes=True):
    """It names its keyword in a helper, and only from its second block on."""

    def fill(block, **keywords):
        canvas.commit_best(block, (yield canvas.ask_proposals(block, **keywords)), len(block))

    for block in canvas.blocks():
        yield from fill(block, without=[-1]) if block.start and prunes else fill(block)


def undeclared(canvas):
    yield from nearby(canvas)


def running(canvas, passes, results):
    results.append((yield from passes(canvas)))
    canvas.finish()


@declare(cache=True)
def running_with_a_cache(canvas, passes, results):
    yield from running(canvas, passes, results)


@declare(group=True)
def group_of_steps(step):
    return step.tokens


@declare(group=True)
def shaken_in_turn(canvas):
    """Each sample starts with the token that the one before it ended with, so none can be decoded alone."""
    for before, sample in zip([None, *canvas.group], canvas.group, strict=False):
        if before:
            sample.commit(0, before.tokens[-1])
        yield from shaken(sample)


@declare(group=True, cache=True)
def everything(canvas):
    for sample in canvas.group:
        for fed in (sample.whole, [2]):
            sample.commit_best([1], (yield sample.ask_proposals([1], fed=fed, without=[-2])), 1)
    yield from shaken_in_turn(canvas)


def broken_hook(layer):
    return len(layer.positions) / 0
