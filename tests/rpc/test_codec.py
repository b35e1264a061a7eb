"""Values come out of a call's encoding as they went in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypar.rpc import codec

DTYPES = (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool, torch.complex64)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 33]), max_size=3))
    tensor = torch.randint(0, 9, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9))))
    tensor = tensor.to(draw(st.sampled_from(DTYPES)))
    views = [tensor, tensor.conj(), *([tensor[1:], tensor.transpose(0, -1)] if shape else [])]
    return draw(st.sampled_from([*views, *([tensor.conj().imag] if tensor.is_complex() else [])]))


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    ATOMS | tensors(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner),
    max_leaves=6,
)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.to(torch.complex64).tolist()
    if isinstance(value, dict):
        return dict, described(list(value.items()))
    return type(value), [*map(described, value)] if isinstance(value, list | tuple) else value


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES)
def test_any_mix_of_atoms_and_tensors_comes_back_equal(value):
    assert described(codec.decode(codec.encode(value))) == described(value)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_small_tensors_with_more_than_their_values_keep_it():
    tagged = torch.ones(2)
    tagged.note = "kept"
    eye = torch.eye(2)
    sent = [eye.to_sparse(), eye.to_sparse_csr(), torch.quantize_per_tensor(eye, 0.5, 1, torch.qint8)]
    sparse, rows, quantized, trainable, noted, nested, meta = (
        codec.decode(codec.encode(each))
        for each in (
            *sent,
            eye.clone().requires_grad_(),
            tagged,
            torch.nested.nested_tensor([eye, eye[:1]]),
            eye.to("meta"),
        )
    )
    assert (sparse.layout, rows.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert all(torch.equal(each, eye) for each in (sparse.to_dense(), rows.to_dense(), quantized.dequantize()))
    assert trainable.requires_grad and noted.note == "kept" and meta.is_meta
    assert [len(each) for each in nested.unbind()] == [2, 1]


def test_a_tensor_arrives_on_the_cpu_whatever_the_default_device_and_can_be_resized():
    payload = codec.encode(torch.ones(7, 11))
    with torch.device("meta"):
        assert codec.decode(payload).sum() == 77
    assert codec.decode(payload).resize_(100).shape == (100,)


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x[::2], lambda x: [x[2]]])
def test_a_tensor_whose_storage_was_freed_is_an_error_and_no_crash(view, left):
    tensor = torch.ones(4)
    value = view(tensor)
    tensor.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="freed"):
        codec.encode(value)
