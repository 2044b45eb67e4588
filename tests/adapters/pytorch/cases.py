"""Calls of PyTorch's operators over their options, in groups that are each exported once."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

# The shape of one row, for one, two and three spatial axes.
SHAPES = {1: (4, 11), 2: (4, 7, 10), 3: (4, 5, 6, 7)}


class Group(NamedTuple):
    """Functions and modules, by name, of a tensor with rows of `shape`."""

    shape: tuple[int, ...]
    cases: Callable[[], dict[str, Callable]]


def grid(**options):
    return [dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())]


def over(function, settings):
    return {f"{function.__name__} {each}": partial(function, **each) for each in settings}


def modules(*layers):
    return {f"{number} {layer}": layer for number, layer in enumerate(layers)}


def convolutions(n):
    plain, transposed = (
        partial(getattr(nn, f"{kind}{n}d"), 4) for kind in ("Conv", "ConvTranspose")
    )
    uneven = (2, 1, 3)[:n]
    modes = ("reflect", "replicate", "circular")
    return modules(
        *(plain(8, 2, **each) for each in grid(stride=[1, 2], dilation=[1, 2], groups=[1, 2])),
        *(plain(2, 3, padding=uneven, padding_mode=mode) for mode in modes),
        plain(4, 3, padding=1, groups=4, bias=False),
        plain(2, uneven, stride=uneven, padding=uneven),
        plain(2, 2, padding="same"),
        plain(2, 3, padding="same", dilation=2),
        plain(2, 3, padding="valid"),
        *(
            transposed(6, 3, stride=2, **each)
            for each in grid(padding=[0, 3], output_padding=[0, 1], groups=[1, 2])
        ),
        transposed(4, uneven, stride=uneven, groups=4, bias=False),
        transposed(2, 2, dilation=3, output_padding=2, padding=1),
    )


def pooling(n):
    def named(name):
        return getattr(F, f"{name}_pool{n}d")

    uneven = (2, 3, 4)[:n]
    windows = [
        {"kernel_size": 2},
        {"kernel_size": 2, "stride": 2, "padding": 1},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": uneven, "stride": uneven[::-1]},
    ]
    windows = [each | {"ceil_mode": ceil} for each in windows for ceil in (False, True)]
    dilated = grid(kernel_size=[2], stride=[3], padding=[1], dilation=[2], ceil_mode=[False, True])
    divisors = [{"divisor_override": 5, **each} for each in windows[4:6] if n > 1]
    sizes = grid(output_size=[1, 5, 13, uneven])

    def unpool(x):
        pooled = named("max")(x, 2, return_indices=True)
        return getattr(F, f"max_unpool{n}d")(*pooled, 2, output_size=x.shape[2:])

    return {
        **over(named("max"), windows + dilated),
        **over(named("max"), [{"return_indices": True, **each} for each in windows[4:] + dilated]),
        **over(named("avg"), windows + divisors),
        **over(named("avg"), [{"count_include_pad": False, **each} for each in windows[2:6]]),
        **over(named("adaptive_avg"), sizes),
        **over(named("adaptive_max"), [{"return_indices": True, **each} for each in sizes]),
        **over(named("lp"), [{"norm_type": 2, "kernel_size": 2}]),
        "ties": lambda x: named("max")((x > 0).float(), 3, 2, 1, return_indices=True),
        "unpool": unpool,
    }


def resizing(n):
    sizes = grid(size=[1, (13, 3, 7)[:n]]) + grid(scale_factor=[2, 0.6, (1.7, 3, 1)[:n]])
    sizes.append({"scale_factor": 1.7, "recompute_scale_factor": True})
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[n]
    modes = grid(mode=["nearest", "nearest-exact", "area"])
    modes += grid(mode=smooth, align_corners=[False, True])
    settings = [size | mode for size in sizes for mode in modes]
    # These factors give the length of the factors 1 and 2.
    settings += grid(scale_factor=[1.05], mode=smooth, align_corners=[True])
    settings += grid(scale_factor=[2.05], mode=smooth, align_corners=[False, True])
    return over(F.interpolate, settings)


def padding(n):
    widths = [(1, 2, 0, 3, 2, 1)[: 2 * n], (2, -1, -2, 1, 1, 0)[: 2 * n]]
    modes = grid(pad=widths, mode=["constant", "reflect", "replicate", "circular"])
    return over(F.pad, [*modes, {"pad": (1, 1), "value": -2.5}])


def normalization():
    layers = modules(
        nn.LayerNorm((7, 10)),
        nn.LayerNorm(10, eps=0.1, elementwise_affine=False),
        nn.RMSNorm(10),
        nn.GroupNorm(2, 4),
        nn.GroupNorm(4, 4, eps=0.1, affine=False),
        nn.InstanceNorm2d(4),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.BatchNorm2d(4, eps=0.1),
        nn.BatchNorm2d(4, affine=False),
        nn.LocalResponseNorm(3),
        nn.utils.parametrizations.weight_norm(nn.Linear(10, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(10, 3)),
    )
    for layer in layers.values():
        for tensor in layer.state_dict().values():
            tensor.copy_(0.5 + torch.rand(tensor.shape))
    return layers | over(F.normalize, grid(p=[1, 2, float("inf")]))


def activations():
    layers = modules(
        *(nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.RReLU()),
        *(nn.ELU(0.7), nn.SELU(), nn.CELU(0.6), nn.GELU(), nn.GELU("tanh"), nn.GLU(1)),
        *(nn.SiLU(True), nn.Mish(), nn.Sigmoid(), nn.LogSigmoid(), nn.Tanh(), nn.Tanhshrink()),
        *(nn.Hardtanh(-2, 0.5), nn.Hardsigmoid(), nn.Hardswish(True), nn.Hardshrink()),
        *(nn.Softplus(), nn.Softplus(2, 1), nn.Softsign(), nn.Softshrink(), nn.Threshold(0.5, 2)),
        *(nn.Softmax(1), nn.Softmin(-1), nn.LogSoftmax(2)),
        *(nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout()),
    )
    return {name: nn.Sequential(Times(4), layer) for name, layer in layers.items()}


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


def arithmetic():
    def on_fractions(name):
        return lambda x: getattr(torch, name)(0.9 * x.sigmoid())

    def on_integers(name):
        return lambda x: getattr(torch, name)(whole(x), torch.arange(11))

    def with_a_vector(name):
        return lambda x: getattr(torch, name)(x.round(), torch.arange(11.0) - 4.5)

    def whole(x):
        return (5 * x).long()

    of_fractions = "acos asin atanh log log10 log1p log2 reciprocal rsqrt sqrt tan logit"
    of_any = "abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor neg round sign sin sinh"
    of_any += " square trunc isnan isinf isfinite logical_not nan_to_num"
    of_two = "add sub mul div atan2 maximum minimum fmod remainder eq ne lt le gt ge"
    of_two += " logical_and logical_or logical_xor"
    return {
        **{name: on_fractions(name) for name in of_fractions.split()},
        **{name: getattr(torch, name) for name in of_any.split()},
        **{name: with_a_vector(name) for name in of_two.split()},
        **{f"bits {name}": on_integers(f"bitwise_{name}") for name in ("and", "or", "xor")},
        **over(torch.div, grid(other=[0.3], rounding_mode=[None, "floor", "trunc"])),
        **over(torch.clamp, [{"min": -0.5}, {"max": 0.5}, {"min": 1, "max": -1}]),
        "acosh": lambda x: torch.acosh(2 + x * x),
        "alpha": lambda x: (torch.add(x, x[:, :1], alpha=2), torch.sub(x, 3, alpha=0.5), 1 - x),
        "numbers": lambda x: (x == 0, x != 0, x < 0, x <= 0, x > 0, x >= 0, x % 0.7, x.fmod(0.7)),
        "doubles": lambda x: (whole(x).double() % 3, whole(x).double().long()),
        "integers": lambda x: (whole(x) // 3, whole(x) / 3, whole(x) * 0.5, whole(x) % 3),
        "truncated": lambda x: torch.div(whole(x), 3, rounding_mode="trunc"),
        "bits": lambda x: (whole(x) & 5, whole(x) | 5, whole(x) ^ 5, ~(x > 0)),
        "shifts": lambda x: [(whole(x) << n, whole(x) >> n) for n in (2, torch.arange(11))],
        "compared with no axes": lambda x: [
            (
                (x.round() / 10).to(dtype) == torch.tensor(0.1),
                torch.tensor(0.1) <= x.round().to(dtype) / 10,
            )
            for dtype in (torch.float16, torch.bfloat16, torch.int64)
        ],
        "scalar overloads": lambda x: [
            *(
                getattr(torch.ops.aten, name).Scalar(x, 0.7)
                for name in ("add", "sub", "mul", "div")
            ),
            torch.ops.aten.div.Scalar_mode(x, 0.7, rounding_mode="floor"),
        ],
        "masks": lambda x: (x * (x > 0), (x > 0) + (x < -1), (x > 0).to(x) - 1),
        "powers": lambda x: (x**2, x**3.0, x.abs() ** 0.7, 2**x, x.abs() ** x),
        "bounds": lambda x: x.clamp(torch.linspace(-1, 0, 11), x[:, :1].abs()),
        "where": lambda x: (torch.where(x > 0, x, 2), x.masked_fill(x[:, :1] > 0, -3)),
        "mixes": lambda x: (torch.lerp(x, x * x, 0.3), torch.addcmul(x, x, x, value=2)),
        "complex": lambda x: ((x + 2j * x.cos()).abs(), torch.linalg.vector_norm(x * 1j, dim=1)),
        "casts": lambda x: (x.half() * 2, x.bfloat16().float(), x.int(), x.bool()),
    }


def reductions():
    several = grid(dim=[-1, (1, 2)], keepdim=[False, True])
    one = grid(dim=[1], keepdim=[False, True])
    cases = {}
    for name in ("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "norm", "var_mean"):
        cases |= over(getattr(torch, name), several)
    for name in ("max", "min", "argmax", "argmin", "prod"):
        cases |= over(getattr(torch, name), one)
    return {
        **cases,
        **over(torch.var, grid(dim=[1], correction=[0, 2])),
        **over(torch.cumsum, grid(dim=[1, -1])),
        **over(torch.sort, grid(dim=[1, -1], descending=[False, True])),
        **over(torch.topk, grid(k=[2], dim=[1, -1], largest=[False, True])),
        "stable": lambda x: x.round().sort(dim=2, stable=True, descending=True),
        "everything": lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.tanh().prod()),
        "logic": lambda x: ((x > 1).any(1), (x > -1).all((1, 2)), (x > 9).any(), (x > 0).sum(1)),
    }


def rearranging():
    def sizes(x):
        n = x.shape[0]
        rounded = (math.ceil(n / 2), math.floor(n * 0.7), math.trunc(n * 1.5), n**2, 9 * n + (-n))
        return [
            x.new_ones(1) * size for size in (*rounded, torch.sym_max(n, 5), torch.sym_min(n, 5))
        ]

    return {
        "rounded sizes": sizes,
        "whole": lambda x: (x[...], x[:]),
        "view": lambda x: (x.view(x.size(0), -1), x.view(-1, 28, 10), x.flatten(2)),
        "reshape": lambda x: x.transpose(1, 3).reshape(x.shape[0] * 2, -1),
        "unflatten": lambda x: x.unflatten(3, (2, 5)),
        "permute": lambda x: (x.permute(0, 3, 1, 2).contiguous(), x.movedim(1, -1), x.mT),
        "squeeze": lambda x: (x[:, :1].squeeze(1), x.squeeze(1), x[:, :1, None].squeeze()),
        "expand": lambda x: (x[:, :1].expand(-1, 3, -1, -1), x[:, :1].expand_as(x)),
        "repeat": lambda x: (x.repeat(1, 2, 1, 3), x.repeat_interleave(2, 1), x.tile(2)),
        "join": lambda x: (torch.cat([x, x > 0], 1), torch.stack([x, -x], -1)),
        "join nothing": lambda x: torch.cat([torch.empty(0), x], 1),
        "split": lambda x: (x.split(3, 2), x.split([1, 3], 1), x.chunk(3, -1), x.unbind(1)),
        "move": lambda x: (x.flip(1, 3), x.roll(2, 3), x.rot90(1, (2, 3))),
        "triangles": lambda x: (x.tril(), x.triu(1), x.diagonal(1, 2, 3)),
        "shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, 1:], 2)),
        "channels": lambda x: F.channel_shuffle(x, 2),
        "windows": lambda x: (x.unfold(2, 3, 2), F.unfold(x, 3, padding=1, stride=2)),
        "fold": lambda x: F.fold(F.unfold(x, 2), (7, 10), 2),
        "layout": lambda x: x.contiguous(memory_format=torch.channels_last).flatten(1),
        "new": lambda x: (x.new_ones(x.shape[0], 2), torch.zeros_like(x), x.new_full((2,), 3)),
        "ranges": lambda x: (x + torch.arange(1, 21, 2), x * torch.tensor(2), x + torch.eye(7, 10)),
        "sizes": lambda x: x.new_ones((3 * x.shape[0] + 1) // 2 - x.shape[0] % 2, 2) / x.numel(),
        "detach": lambda x: x.detach() * x.clone(),
    }


def indexing():
    index = torch.tensor([3, 0, 0, 2])

    def order(x):
        return x.argsort(1)[:, :2, :5]

    return {
        "entries": lambda x: (x[:, 1], x[..., -1], x[:, None, 2, :, 3]),
        "slices": lambda x: (x[:, 1:], x[..., -4:-1], x[..., ::3], x[:, 2:99], x[:, 3:1]),
        "narrow": lambda x: x.narrow(2, 1, 3),
        "lists": lambda x: (x[:, [2, -1]], x[:, index, index], x[:, index, :, index[:, None]]),
        "select": lambda x: x.index_select(2, index),
        "gather": lambda x: (x.gather(1, order(x)), x.gather(-1, x.argsort(3))),
        "scatter": lambda x: (x.scatter(1, order(x), -x), x.scatter(1, order(x), 7.0)),
        "scatter_add": lambda x: x.scatter_add(1, order(x) // 2, x),
        "index_add": lambda x: x.index_add(1, index, x),
        "one_hot": lambda x: F.one_hot(x.argmax(1), 4),
        "embedding": lambda x: F.embedding(x.argmax(1), torch.arange(8.0).view(4, 2)),
    }


def order_statistics():
    def spoiled(function):
        """With ties, and with NaN in some places."""
        return lambda x: function(x.round().masked_fill(x > 1.5, math.nan))

    cases = {"everything": lambda x: (x.median(), x.nanmedian(), x.nan_to_num().median())}
    for name in ("cumprod", "cummax", "cummin", "logcumsumexp"):
        cases |= over(getattr(torch, name), grid(dim=[1, -1]))
    for name in ("median", "nanmedian"):
        cases |= over(getattr(torch, name), grid(dim=[2, -1], keepdim=[False, True]))
    edges = torch.tensor([-1.0, 0.0, 0.0, 2.0])
    cases |= over(torch.bucketize, grid(boundaries=[edges], right=[False, True]))
    cases["quantile"] = partial(torch.quantile, q=0.3, dim=2)
    return {
        **cases,
        **{f"spoiled {name}": spoiled(case) for name, case in cases.items()},
        **over(torch.kthvalue, grid(k=[1, 3], dim=[1, -1], keepdim=[False, True])),
        "no numbers": lambda x: (x * math.nan).nanmedian(1).values,
        "integers": lambda x: (x.long().median(1), x.long().cummax(2), (x > -1).cumprod(1)),
        "searchsorted": lambda x: (
            torch.searchsorted(x.round().sort().values, -x.round(), side="right"),
            torch.searchsorted(x, -x, sorter=x.argsort()),
        ),
    }


def scattering():
    def scatter_reduce(x, dtype, **options):
        values = (3 * x).to(dtype)
        return values.scatter_reduce(1, x.argsort(1)[:, :3, :5] // 2, -values, **options)

    def index_reduce(x, **options):
        return x.index_reduce(-3, torch.tensor([3, 0, 0, 2]), -x, **options)

    def bags(x, **options):
        return F.embedding_bag(x[:, 0].argmax(1), table, **options)

    def uneven_bags(x, include_last_offset, **options):
        offsets = torch.tensor([0, 0, 1, 6, 10][: 4 + include_last_offset])
        options |= {"offsets": offsets, "include_last_offset": include_last_offset}
        return F.embedding_bag(x[0, 0].argmax(0), table, **options)

    class Weighted(nn.EmbeddingBag):
        def forward(self, x):
            return super().forward(x[:, 0].argmax(1), per_sample_weights=x[:, 1, 0])

    table = torch.randn(7, 3)
    reduces = {"reduce": ["prod", "mean", "amax", "amin"], "include_self": [False, True]}
    modes = {"mode": ["sum", "mean", "max"], "padding_idx": [None, -2]}
    return {
        **over(scatter_reduce, grid(dtype=[torch.float32, torch.int64], **reduces)),
        **over(scatter_reduce, grid(dtype=[torch.float32], reduce=["sum"], include_self=[False])),
        **over(index_reduce, grid(**reduces)),
        **over(bags, grid(**modes)),
        **over(uneven_bags, grid(include_last_offset=[False, True], **modes)),
        "as in training": lambda x: torch.ops.aten._embedding_bag(
            table, x[0, 0].argmax(0), torch.tensor([0, 4])
        )[0],
        **modules(Weighted(7, 3, mode="sum", padding_idx=0)),
    }


def sampling():
    def sample(x, **options):
        return F.grid_sample(x, 1.5 * x[:, :2, :5, -2:], **options)

    def volume(x, **options):
        return F.grid_sample(x[:, None], 1.5 * x[:, None, :2, :5, -3:], **options)

    def thin(x, **options):
        return F.grid_sample(x[:, :, :1], 1.5 * x[:, :2, :5, -2:], **options)

    def halfway(x, align_corners):
        places = (4 * x[..., :2]).round() / 4
        return F.grid_sample(x[..., :5, :4], places, "nearest", align_corners=align_corners)

    def affine(x, **options):
        flat = F.affine_grid(x[:, 0, :2, :3], x.shape, **options)
        return flat, F.affine_grid(x[:, 0, :3, :4], x[:, None].shape, **options)

    corners = {"align_corners": [False, True]}
    edges = {"padding_mode": ["zeros", "border", "reflection"], **corners}
    return {
        **over(sample, grid(mode=["bilinear", "nearest", "bicubic"], **edges)),
        **over(volume, grid(mode=["bilinear", "nearest"], **edges)),
        **over(thin, grid(padding_mode=["reflection"], **corners)),
        **over(halfway, grid(**corners)),
        **over(affine, grid(**corners)),
    }


def fourier():
    def stft(x, **options):
        return torch.stft(x.flatten(1), 8, return_complex=True, **options)

    def of_complex(name):
        function = getattr(torch.fft, name)
        return lambda x: [function(torch.complex(x, x.cos()), norm=norm) for norm in norms]

    norms, window = ("backward", "ortho", "forward"), torch.hann_window(8)
    return {
        **over(stft, grid(window=[window], center=[False, True], normalized=[False, True])),
        **over(stft, grid(window=[window[:5]], win_length=[5], hop_length=[3], onesided=[False])),
        **over(torch.fft.rfft, grid(n=[6, 15], dim=[1, -1])),
        **over(torch.fft.fft2, grid(norm=norms)),
        **{name: of_complex(name) for name in ("fft", "ifft2", "irfft", "irfft2", "hfft")},
        "own window": lambda x: stft(x, window=torch.hann_window(8), pad_mode="constant").abs(),
        "there and back": lambda x: torch.fft.irfft2(torch.fft.rfft2(x), x.shape[1:]),
        "shift": lambda x: torch.fft.fftshift(torch.fft.ihfft(x), -1),
        "parts": lambda x: ((z := torch.polar(x.abs(), x[:, :1])).real, z.imag, z.angle()),
        "pairs": lambda x: torch.view_as_complex(torch.stack([x, -x], -1)).conj() * x,
        "broadcast": lambda x: torch.complex(x, x[0, 0]),
    }


def in_place():
    def through_a_view(x):
        view = x.view(x.shape[0], -1)[:, 3:20:2]
        view.mul_(2).relu_()
        return x, view

    def seen_by_a_view(x):
        view = x.transpose(1, 2)
        before = view + 0
        x += 1
        return before, view

    def assigned(x):
        x[:, 0] = 1
        x[:, 1:3, ::2] = x[:, 3:, :1]
        x[..., -1] -= x[..., 0]
        x[:, [3, 1], 2] = torch.arange(10.0)
        return x

    def masked(x):
        x[x < 0] = 0.5
        x[:, torch.tensor([True, False, True, False])] = -1
        return x.masked_fill_(x > 1, 3).clamp_(max=2)

    def halves(x):
        first, second = x.chunk(2, 1)
        first.zero_()
        second.sigmoid_()
        return x

    def filled(x):
        new, like = torch.empty(x.shape[0], 3), torch.empty_like(x)
        new[:, 0], new[:, 1:] = x[:, 0, 0, 0], 2
        return new, like.copy_(x[:, :1]), x.fill_(3)

    def windows(x):
        table = torch.arange(40.0).view(4, 1, 10).clone()
        table.unfold(0, 2, 2)[..., 0].neg_()
        return x + table

    def without_gradients(x):
        with torch.no_grad():
            return x.div_(2)

    each = (through_a_view, seen_by_a_view, assigned, masked, halves, filled, without_gradients)
    return {function.__name__: function for function in (*each, windows)}


def products():
    matrix, cube, bias = torch.randn(11, 3), torch.randn(2, 11, 3), torch.randn(2)
    return {
        **modules(nn.Linear(11, 3), nn.Linear(11, 3, bias=False)),
        "bilinear": lambda x: (
            F.bilinear(x, x[..., :3], cube),
            F.bilinear(x, x[..., :3], cube, bias),
        ),
        "matmul": lambda x: (x @ matrix, x @ x.mT, x @ matrix[:, 0]),
        "einsum": lambda x: torch.einsum("ncl,ndl->ncd", x, x),
        "addmm": lambda x: torch.addmm(matrix[0], x[:, 0], matrix, beta=0.5, alpha=2),
        "baddbmm": lambda x: torch.baddbmm(x[..., :4], x, x.mT, beta=0.5, alpha=2),
        "attention": lambda x: F.scaled_dot_product_attention(x, -x, x, is_causal=True),
        "transformer": nn.Sequential(
            nn.Linear(11, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        ),
    }


def recurrent():
    return modules(nn.GRU(3, 2, batch_first=True), nn.LSTM(3, 2, batch_first=True))


GROUPS = {
    **{
        f"{family.__name__} {n}d": Group(shape, partial(family, n))
        for family in (convolutions, pooling, resizing, padding)
        for n, shape in SHAPES.items()
    },
    **{each.__name__: Group(SHAPES[1], each) for each in (activations, arithmetic, products)},
    **{
        each.__name__: Group(SHAPES[2], each)
        for each in (normalization, reductions, rearranging, indexing, in_place)
    },
    **{each.__name__: Group(SHAPES[2], each) for each in (order_statistics, scattering, sampling)},
    "fourier": Group(SHAPES[1], fourier),
    "recurrent": Group((2, 3), recurrent),
}
