import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from normprobe.tensors import chunks, distance, l1_norm, l2_norm, l2_norms, norms, peak, row_norms

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]


@st.composite
def tensors(draw):
    """Any float type, odd sizes, strided or misaligned, over the type's whole range."""
    dtype = draw(st.sampled_from(DTYPES))
    reach = {torch.float16: 3, torch.float8_e4m3fn: 1}.get(dtype, 36)
    shape = draw(st.integers(1, 130)), draw(st.integers(2, 300))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    whole = (values * 10.0 ** draw(st.integers(-reach, reach))).to(dtype)
    return draw(st.sampled_from([whole, whole.T, whole[:, 1::2], whole.flatten()[1:]]))


def exact(tensor):
    return math.sqrt(math.fsum(np.square(tensor.double().numpy().ravel())))


def close(value):
    return pytest.approx(value, rel=1e-6, abs=0)


@given(st.lists(tensors(), min_size=1, max_size=4))
def test_norms_equal_the_exact_sum(group):
    expected = close([exact(tensor) for tensor in group])
    assert [l2_norm(tensor) for tensor in group] == expected
    assert l2_norms(group) == expected
    assert l1_norm(group[0]) == close(np.abs(group[0].double().numpy()).sum())
    assert math.hypot(*row_norms(group[0]).tolist()) == close(exact(group[0]))


@given(st.lists(tensors(), min_size=1, max_size=4))
def test_the_batched_path_for_devices_gives_the_same(group):
    expected = close([exact(tensor) for tensor in group])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        patch.setattr(norms, "_DEVICE_CHUNK", 5000)
        assert [norm.item() for norm in l2_norms(group)] == expected


@given(
    st.sampled_from([1, 256, 4099, 32768]),
    st.lists(st.sampled_from([1, 3, 0, 1e-30, 1e25]), min_size=2, max_size=20),
    st.sampled_from(DTYPES[:3]),
)
def test_tensors_of_one_shape_keep_their_own_norms(size, scales, dtype):
    generator = torch.Generator().manual_seed(0)
    group = [(torch.randn(size, generator=generator) * scale).to(dtype) for scale in scales]
    assert l2_norms(group) == close([exact(tensor) for tensor in group])


@given(tensors(), st.integers(20, 5000))
def test_chunks_cover_the_tensor_once(tensor, limit):
    pieces = [piece.double().flatten() for piece in chunks(tensor, limit)]
    assert max(map(len, pieces)) <= limit
    assert torch.equal(torch.cat(pieces), tensor.double().flatten())


@pytest.mark.parametrize(
    ("count", "number", "dtype", "expected"),
    [
        (10000, 1000, torch.float16, 1e5),
        (4, 1e20, torch.float32, 2e20),
        (4, 1e-30, torch.float32, 2e-30),
        (40000, 1e25, torch.float32, 2e27),
        (40000, 1e-25, torch.float32, 2e-23),
        (2**22, 0.1, torch.float32, 204.8),
    ],
)
def test_b24_b25_no_overflow_underflow_or_drift(count, number, dtype, expected):
    assert l2_norms([torch.full((count,), number, dtype=dtype)]) == [close(expected)]


@pytest.mark.parametrize("size", [3, 20000])
def test_nan_and_inf_are_data(size):
    tensor = torch.ones(size)
    tensor[1] = -math.inf
    assert l2_norm(tensor) == peak(tensor) == math.inf
    tensor[-1] = math.nan
    assert all(math.isnan(measure(tensor)) for measure in (l2_norm, peak, l1_norm))


def test_a_distance_between_half_precision_tensors_is_not_rounded():
    first, second = torch.randn(2, 999, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert distance(first, second) == close(exact(first.double() - second.double()))
