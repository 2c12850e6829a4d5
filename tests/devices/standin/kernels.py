"""Ops that only a GPU has, with the habits of its kernels."""

import math

import torch

_library = torch.library.Library("aten", "IMPL")


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def _attention(q, k, v, bias, wants_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    scores, seed = _scores(q, k), torch.zeros((), dtype=torch.long)
    logsumexp = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
    return scores.softmax(-1) @ v, logsumexp, seed, seed.clone()


def _attention_backward(gradient, q, k, v, bias, result, logsumexp, *rest, **settings):
    weights = (_scores(q, k) - logsumexp[..., : q.shape[2], None]).exp()
    of_scores = weights * (gradient @ v.mT - (gradient * result).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
    return of_scores @ k, of_scores.mT @ q, weights.mT @ gradient, None


_library.impl("_scaled_dot_product_efficient_attention", _attention, "PrivateUse1")
_library.impl("_scaled_dot_product_efficient_attention_backward", _attention_backward, "PrivateUse1")
_library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
