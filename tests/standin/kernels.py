"""The operations that only a GPU has. Each is written for CPU tensors, and `native/kernels.h` runs it for the device."""

import collections
import math
import warnings

import standin_native as native
import torch

attention_calls = collections.Counter()  # Forward passes by fused kernel: "flash", "paged", "efficient" or "cudnn".
_library = torch.library.Library("aten", "IMPL")


def install():
    for name, function in {
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_scaled_dot_product_cudnn_attention": _cudnn,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
        "_flash_attention_forward": _paged_flash,
        "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
        "bmm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    }.items():
        _library.impl(name, function, "CPU")
    with warnings.catch_warnings(action="ignore"):  # A torch that was built with CUDA has a kernel already.
        _library.impl("histc", _histc, "CUDA")
    native.install({"histc"})


def _histc(values, bins=100, min=0, max=0):
    """On a GPU it takes integers too."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


class _Attention:
    """In float32, as the fused kernels are inside. Only its inputs and results take the device's memory."""

    def __init__(self, query, key, value, bias, dropout, is_causal, scale, seed):
        self._like = query, key, value
        self._scale = query.size(3) ** -0.5 if scale is None else scale
        self._query = query.float()
        self._key, self._value = (
            each.float().repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value)
        )
        logits = self._query @ self._key.mT * self._scale + (0 if bias is None else bias)
        if is_causal:
            logits.masked_fill_(torch.ones_like(logits[0, 0], dtype=torch.bool).triu(1), -math.inf)
        self.log_sum_exp = logits.logsumexp(3)
        self._weights = torch._safe_softmax(logits, 3)
        self._kept = 1
        if dropout:
            draws = torch.empty_like(logits).uniform_(generator=torch.Generator().manual_seed(int(seed.sum())))
            self._kept = (draws >= dropout) / (1 - dropout)

    def output(self):
        """In memory, the tokens come before the heads."""
        result = (self._weights * self._kept) @ self._value
        return result.transpose(1, 2).to(self._like[0].dtype).contiguous().transpose(1, 2)

    def gradients(self, grad):
        """Of the query, the key, the value and the bias."""
        of_weights = grad.float() @ self._value.mT * self._kept
        of_logits = self._weights * (of_weights - (of_weights * self._weights).sum(3, keepdim=True))
        found = (
            of_logits @ self._key * self._scale,
            of_logits.mT @ self._query * self._scale,
            (self._weights * self._kept).mT @ grad.float(),
        )
        pairs = zip(found, self._like, strict=True)
        summed = [each.unflatten(1, (like.size(1), -1)).sum(2).to(like.dtype) for each, like in pairs]
        return *summed, of_logits.to(grad.dtype)


def _forward(kernel, query, key, value, bias, dropout, is_causal, scale):
    """The output, the log-sum-exp and the dropout's seed."""
    attention_calls[kernel] += 1
    seed = 0
    if dropout:
        generator = torch.cuda.default_generators[native.current_device()]
        generator.set_offset(generator.get_offset() + 4)
        seed = hash((generator.initial_seed(), generator.get_offset()))
    seed = torch.tensor(seed, device="cpu")
    attention = _Attention(query, key, value, bias, dropout, is_causal, scale, seed)
    return attention.output(), attention.log_sum_exp, seed


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, log_sum_exp, seed = _forward("flash", query, key, value, None, dropout, is_causal, scale)
    return output, log_sum_exp, None, None, query.size(2), key.size(2), seed, seed.clone(), query.new_empty(0)


def _paged_flash(query, key, value, query_starts, key_starts, most_queries, most_keys, *_, **options):
    """Only over pages, with the demands of FlashAttention 2. A sequence's last query is its last key's."""
    attention_calls["paged"] += 1
    table, used, left = options["block_table"], options["seqused_k"], options["window_size_left"]
    if query.itemsize != 2 or query.size(2) % 8 or query.size(2) > 256 or key.size(1) % 256:
        raise RuntimeError("FlashAttention takes 16 bits, heads in multiples of 8 up to 256, and pages in those of 256")
    assert {each.dtype for each in (query_starts, key_starts, used, table)} == {torch.int32}
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape and options["window_size_right"] == 0
    assert len(query_starts) == len(key_starts) == len(used) + 1 == len(table) + 1
    assert used.max() <= most_keys and query_starts.diff().max() <= most_queries
    outputs, sums = [], []
    for own, pages, count in zip(query.split(query_starts.diff().tolist()), table.long(), used.tolist(), strict=True):
        places = torch.arange(0 if left < 0 else max(0, count - len(own) - left), count)
        seen = (each[pages[places // each.size(1)], places % each.size(1)] for each in (key, value))
        ahead = places - torch.arange(count - len(own), count)[:, None]
        bias = torch.where((ahead > 0) | ((ahead < -left) & (left >= 0)), -math.inf, 0.0)
        tensors = (each.transpose(0, 1)[None] for each in (own, *seen))
        attention = _Attention(*tensors, bias, 0.0, False, options.get("scale"), None)
        outputs.append(attention.output()[0].transpose(0, 1))
        sums.append(attention.log_sum_exp[0])
    return torch.cat(outputs), torch.cat(sums, 1), *(query.new_empty(0) for _ in range(3))


def _cudnn(query, key, value, bias, with_log_sum_exp, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, log_sum_exp, seed = _forward("cudnn", query, key, value, bias, dropout, is_causal, scale)
    return output, log_sum_exp, None, None, query.size(2), key.size(2), seed, seed.clone(), query.new_empty(0)


def _efficient(query, key, value, bias, with_log_sum_exp, dropout=0.0, is_causal=False, *, scale=None):
    output, log_sum_exp, seed = _forward("efficient", query, key, value, bias, dropout, is_causal, scale)
    return output, log_sum_exp, seed, seed.clone()


def _flash_backward(grad, query, key, value, *rest, scale=None):
    dropout, is_causal, seed, _ = rest[-4:]
    return _Attention(query, key, value, None, dropout, is_causal, scale, seed).gradients(grad)[:3]


def _cudnn_backward(grad, query, key, value, output, log_sum_exp, seed, offset, bias, *rest, scale=None):
    dropout, is_causal = rest[-2:]
    return _Attention(query, key, value, bias, dropout, is_causal, scale, seed).gradients(grad)[:3]


def _efficient_backward(grad, query, key, value, bias, *rest, scale=None):
    seed, _, dropout, wanted, is_causal = (*rest, False)[2:7]
    *gradients, of_bias = _Attention(query, key, value, bias, dropout, is_causal, scale, seed).gradients(grad)
    return *gradients, of_bias if wanted[3] else None
