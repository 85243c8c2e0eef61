"""`torch.compile` with our backend gives what eager torch gives."""

import copy
import gc
import math
import multiprocessing
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import tircost

torch = pytest.importorskip("torch", reason="it needs the torch extra")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from tests.compiler.unscheduled import unscheduled  # noqa: E402
from tircost.compiler import pipeline  # noqa: E402
from tircost.compiler.torch_backend import backend, bounds, libraries, specializing, tracing  # noqa: E402


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Counted:
    """A library whose calls are counted, since torch runs a part in silence if its library refuses."""

    def __init__(self, library, compiler):
        self.inputs, self._library, self._compiler = library.inputs, library, compiler

    def __call__(self, arrays):
        outputs = self._library(arrays)
        self._compiler.library_calls += 1
        return outputs


class Compiler:
    """`torch.compile` with quick builds. It keeps the reports, and fails the test if a part is not compiled."""

    def __init__(self):
        self.reports, self.library_calls = [], 0

    def build(self, source, options):
        return Counted(unscheduled(source), self)

    def __call__(self, function, freeze=False, **how):
        options = {"report": self.reports.append, "freeze": freeze}
        return torch.compile(function, backend=backend, options=options, **how)

    @property
    def parts(self):
        return [part for report in self.reports for part in report.parts]

    @property
    def left(self):
        return [each.function for report in self.reports for each in report.fallbacks]


@pytest.fixture
def compiler(monkeypatch, recwarn):
    compiler = Compiler()
    monkeypatch.setattr(libraries, "build", compiler.build)
    yield compiler
    assert not [str(each.message) for each in recwarn if "tircost leaves" in str(each.message)]


def assert_alike(found, wanted):
    """In values, types, strides and the memory that they share."""
    assert_close(found, wanted, check_stride=True, equal_nan=True)
    for relation in (torch._C._is_alias_of, lambda a, b: a is b):
        ours, theirs = ([[relation(a, b) for a in each] for b in each] for each in (found, wanted))
        assert ours == theirs


def test_the_installed_backend_builds_one_library_for_equal_layers(monkeypatch):
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    installed = EntryPoint("tircost", project["entry-points"]["torch_dynamo_backends"]["tircost"], "").load()
    builds, reports, tune_model = [], [], libraries.tune_model
    monkeypatch.setattr(libraries, "tune_model", lambda *a, **k: builds.append(1) or tune_model(*a, **k))
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(8, 8)

    def model(x):
        return second(torch.linalg.matrix_exp(first(x).relu()).contiguous()).relu()

    options = {"show": False, "cores": 1, "report": reports.append}
    fast = torch.compile(model, backend=installed, options=options)
    assert torch.equal(fast(x), fast(x))
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(builds) == 1 and len(reports[0].parts) == 2
    assert "1 x linalg_matrix_exp" in str(reports[0])


def test_weights_are_read_at_each_call_and_one_plan_serves_and_frees_every_model(compiler):
    def new():
        layers = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 3)
        return nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)

    x, weights = torch.randn(2, 2, 3, 3), []
    for _ in range(2):
        model = new()
        fast = compiler(model)
        fast(x)
        model[0].weight.data[1, 1, 0, 1] += 1
        model[1].running_var.data[2] = 5
        model[4].bias.data = torch.randn(3)
        assert_close(fast(x), model(x))
        weights.append(weakref.ref(model[0].weight.untyped_storage()))
    del model, fast
    gc.collect()
    assert [each() for each in weights] == [None, None]
    assert len(compiler.parts) == 1 and not compiler.left
    x.resize_(1000)  # Torch forbids it for memory that numpy has seen.


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.state = nn.Parameter(torch.randn(4)), torch.zeros(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.state = self.state + x
        y = self.state * self.scale + self.total
        self.total += 1
        return y


@pytest.mark.parametrize(("freeze", "plans"), [(False, 1), (True, 2)])
def test_state_that_is_rebound_or_changed_is_no_weight(compiler, freeze, plans):
    model, x = Scaled(), torch.randn(4)
    eager, fast = copy.deepcopy(model), compiler(model, freeze)
    for _ in range(4):
        assert_close(fast(x), eager(x))
    assert len(compiler.reports) == plans


def test_frozen_weights_are_constants_of_their_own_model_s_plan_and_go_with_it(compiler, monkeypatch):
    built = []

    def build(source, options):
        built.append(weakref.ref(library := unscheduled(source)))
        assert len(library.inputs) == 1
        return library

    monkeypatch.setattr(libraries, "build", build)
    models, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(2, 4)
    for model in models * 2:
        assert_close(compiler(model, freeze=True)(x), model(x))
    del model, models[0]
    gc.collect()
    assert [each() is None for each in built] == [True, False]


def test_outputs_have_eager_s_strides_and_share_its_memory(compiler):
    def model(image, rows, wide):
        y = image.relu()
        z = (rows * 2).t()
        z += 1
        first, second = (wide + 1).chunk(2)
        large = wide[:, :1] + torch.arange(5000.0).expand(4, -1)
        outputs = y, y.permute(0, 2, 3, 1).view(-1, 4), z, z.contiguous(), rows[0], first, second
        return *outputs, rows.clone(), rows.clone(), y.float(), large.t().exp(), rows.sum(), rows[:0] * 2

    def arguments():
        image = torch.randn(2, 4, 1, 3).to(memory_format=torch.channels_last)
        return image, torch.randn(5, 6)[1:, ::2], torch.randn(3).expand(4, 3)

    fast = compiler(model)
    for given in (arguments(), arguments()):
        assert_alike((*fast(*given), *given), (*model(*given), *given))
    assert compiler.left == ["iadd"]


def test_changes_in_place_are_seen_through_every_alias(compiler):
    def model(cache, alias, at):
        before = alias * 2
        cache.index_copy_(0, at, before[:1] + 1)
        made = alias + 1
        made.mul_(3).clamp_(max=4)
        row = made[0]
        made += 1
        return before, made, row * 2

    fast, base = compiler(model), torch.randn(3, 2)
    for _ in range(2):
        ours, theirs, at = base.clone(), base.clone(), torch.tensor([1])
        assert_alike((*fast(ours, ours[:], at), ours), (*model(theirs, theirs[:], at), theirs))
    assert compiler.left == ["index_copy_", "iadd"]


def test_random_operators_and_running_statistics_are_torch_s(compiler):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    eager, x = copy.deepcopy(model), torch.randn(8, 4)

    def noisy(layers, x):
        return layers(x) + torch.randn_like(x)

    found = []
    for function, layers in ((compiler(noisy), model), (noisy, eager)):
        torch.manual_seed(1)
        found.append((function(layers, x), function(layers, x), torch.rand(1), layers.state_dict()))
    assert_close(*found)
    assert compiler.parts == [["linear"], ["add"]]


def test_numbers_that_change_are_not_compiled_for_each_value(compiler):
    def model(x, limit, count):
        return x.exp().clamp(max=limit) * count

    fast, x = compiler(model), torch.randn(4)
    for limit, count in [(0.5, 2), (0.7, 3), (0.9, 4), (1.1, 5), (-0.0, 6), (float("inf"), 7)]:
        assert_close(fast(x, limit, count), model(x, limit, count))
    assert compiler.parts == [["exp", "clamp", "mul"], ["exp", "clamp", "mul"], ["exp"]]


def test_only_so_many_sizes_of_image_are_compiled_and_late_ones_only_if_they_come_again(
    compiler, monkeypatch
):
    monkeypatch.setattr(specializing, "MOST_PLANS", 3)
    layer = nn.Conv2d(1, 2, 2)
    fast, plans = compiler(layer, dynamic=True), []
    for batch, side in enumerate((3, 4, 5, 6, 5, 6, 6, 3), 7):
        x = torch.randn(batch, 1, side, side)
        assert_close(fast(x), layer(x))
        plans.append(len(compiler.parts))
    assert plans == [1, 2, 2, 2, 3, 3, 3, 3] and not compiler.left


class Decoder(nn.Module):
    """With a growing KV cache, a mask, a table of positions and a dropout rate, as transformers' have."""

    def __init__(self):
        super().__init__()
        self.positions, self.project, self.rate = nn.Embedding(64, 8), nn.Linear(8, 16), 0.1

    def forward(self, x, past, mask):
        (batch, tokens, _), seen = x.shape, past.shape[2]
        x = functional.dropout(x + self.positions(torch.arange(seen, seen + tokens)), self.rate, False)
        query, key = self.project(x.view(-1, 8)).view(batch, tokens, 2, 2, 4).permute(2, 0, 3, 1, 4)
        keys = torch.cat([past, key], 2)
        mixed = functional.scaled_dot_product_attention(
            query, keys, keys, mask[:, None, None, : seen + tokens]
        )
        return mixed.transpose(1, 2).reshape(batch, tokens, 8)[:, -1] / tokens, keys


def test_one_library_serves_every_batch_and_length(compiler):
    model = Decoder()
    fast = compiler(model, dynamic=True)
    for batch, tokens, seen in [(3, 5, 6), (2, 2, 2), (7, 33, 20), (4, 4, 9)]:
        mask = torch.arange(seen + tokens) != torch.arange(batch)[:, None]
        given = torch.randn(batch, tokens, 8), torch.randn(batch, 2, seen, 4), mask
        assert_alike(fast(*given), model(*given))
    assert len(compiler.reports) == len(compiler.parts) == 1 and not compiler.left
    assert compiler.library_calls == 4


def test_one_library_convolves_every_length(compiler):
    model = torch.nn.Conv1d(4, 8, 3, stride=2, padding=1)
    fast = compiler(model)
    for length in (21, 8, 14):
        torch._dynamo.mark_dynamic(x := torch.randn(1, 4, length), 2)
        assert_close(fast(x), model(x))
    assert len(compiler.reports) == 1 and compiler.library_calls == 3 and not compiler.left


def test_sizes_that_have_been_equal_are_one_size_until_they_differ(compiler):
    def model(query, keys, values, other):
        return functional.scaled_dot_product_attention(query, keys, values), other * 2

    fast, query = compiler(model), torch.randn(1, 1, 1, 4)
    for length, other in [(3, 3), (5, 5), (5, 6), (7, 2)]:
        given = torch.randn(1, 1, length, 4), torch.randn(1, 1, length, 4), torch.randn(other)
        for tensor in given:
            torch._dynamo.mark_dynamic(tensor, max(tensor.ndim - 2, 0))
        assert_close(fast(query, *given), model(query, *given))
    assert [len(each.ranges) for each in compiler.reports] == [1, 2]
    assert compiler.library_calls == 4 and not compiler.left


def test_attention_is_compiled_although_only_its_values_are_marked_as_dynamic(compiler):
    query, keys, values = torch.randn(1, 1, 1, 4), torch.randn(1, 1, 7, 4), torch.randn(1, 1, 7, 4)
    torch._dynamo.maybe_mark_dynamic(values, 2)  # As in a cache with a sliding window.
    attention = functional.scaled_dot_product_attention
    assert_close(
        compiler(lambda *given: attention(*given))(query, keys, values), attention(query, keys, values)
    )
    assert compiler.library_calls == 1


@pytest.mark.parametrize("correction", [1.5, -0.25, 1, 6])
@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
def test_a_variance_over_a_size_that_varies_keeps_the_fraction_of_its_correction(correction, compiler):
    def model(x):
        return x.var(0, correction=correction)

    fast = compiler(model)
    for rows in (9, 5):
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 3), 0)
        assert_close(fast(x), model(x))
    assert compiler.library_calls == 2


@pytest.mark.parametrize("has_unit", [False, True])
def test_narrow_floats_and_empty_tensors_are_compiled_unless_torch_has_a_matrix_unit(
    compiler, monkeypatch, has_unit
):
    monkeypatch.setattr(tracing, "_HAS_MATRIX_UNIT", has_unit)
    narrow, half = nn.Linear(4, 4).bfloat16(), nn.Linear(4, 4).half()

    def model(x):
        cache = torch.cat([torch.tensor([]), x], -2)
        return half(cache.half()), half(x[:0].half()), narrow(x.bfloat16())

    x = torch.randn(3, 4)
    assert_close(compiler(model)(x), model(x))
    assert compiler.left == ["bfloat16", "linear"] * has_unit and compiler.library_calls == 1


def test_a_range_grows_geometrically_once_a_call_passes_it(compiler, monkeypatch):
    monkeypatch.setattr(bounds, "_LARGEST_SIZE", 8)
    fast = compiler(lambda x: x.exp(), dynamic=True)
    for length in (3, 8, 9, 2, 32):
        x = torch.randn(length)
        assert_close(fast(x), x.exp())
    assert [str(each.ranges) for each in compiler.reports] == [
        "{'x.size()[0]': 2..8}",
        "{'x.size()[0]': 2..32}",
    ]
    assert compiler.library_calls == 5


def test_sizes_that_vary_keep_eager_s_strides_and_pass_between_parts_and_torch(compiler):
    def model(x, wide):
        flat = (x.transpose(0, 1) * 2).flatten()[1:]
        spectrum = torch.fft.ifft(flat).real
        return spectrum + 1, x.transpose(0, 1)[:, None] + wide.t()[:, None], torch.ones(x.shape[:1])

    fast = compiler(model, dynamic=True)
    for rows, columns in [(3, 5), (6, 2)]:
        given = torch.randn(rows, columns + 1)[:, 1:], torch.randn(columns).expand(rows, -1)
        assert_alike(fast(*given), model(*given))
    assert len(compiler.reports) == 1 and compiler.library_calls == 2 * len(compiler.parts) == 4


@pytest.mark.filterwarnings("error:Raw Sym")
def test_a_library_for_a_range_is_checked_although_a_table_is_shorter(monkeypatch):
    monkeypatch.setattr(bounds, "_LARGEST_SIZE", 64)
    table, reports = nn.Embedding(16, 4), []

    def model(x):
        return x + table(torch.arange(x.shape[0]))

    options = {"show": False, "cores": 1, "report": reports.append}
    fast = torch.compile(model, backend=backend, options=options, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(16, 4)):
        assert_close(fast(x), model(x))
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.randn(17, 4))
    assert [each.parts for each in reports] == [[["arange", "embedding", "add"]]]


def test_what_depends_on_elements_is_never_fixed(compiler):
    def model(x):
        y = x * 2
        return y[y > 0] + 1, x * y.sum().item()

    fast = compiler(model, fullgraph=True)
    for x in (torch.tensor([1.0, -1, 2]), torch.tensor([-3.0, -1, 2])):
        assert_close(fast(x), model(x))


def test_gradients_are_torch_s(compiler):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)

    def model(x):
        y = layer(x).tanh()
        return y.t(), y.argmax(1), y.detach() * 2

    def gradients(function):
        outputs = function(x)
        (first,) = torch.autograd.grad(outputs[0].mul_(2).sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [x, layer.bias])
        return [each.requires_grad for each in outputs], first, second

    with torch.enable_grad():
        fast = compiler(lambda x: tuple(each.clone() for each in model(x)))
        for _ in range(2):
            assert_close(gradients(fast), gradients(lambda x: tuple(each.clone() for each in model(x))))
    assert len(compiler.parts) == 1


def test_one_output_has_a_gradient_by_another(compiler):
    def model(x):
        hidden = x * 2
        return hidden, hidden.square().sum()

    with torch.enable_grad():
        hidden, loss = compiler(model)(torch.ones(2, requires_grad=True))
        assert torch.autograd.grad(loss, hidden)[0].tolist() == [4, 4]


def test_no_grad_inference_mode_and_autocast_hold(compiler):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def model(x):
        with torch.no_grad():
            quiet = layer(x) + 1
        with torch.autocast("cpu", torch.float16):
            narrow = layer(x)
        return quiet, narrow

    fast = compiler(model)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            for ours, theirs in zip(fast(x), model(x), strict=True):
                assert_close(ours, theirs, rtol=2e-3, atol=2e-3)
                assert (ours.requires_grad, ours.is_inference()) == (
                    theirs.requires_grad,
                    theirs.is_inference(),
                )


def test_an_index_out_of_range_gets_torch_s_own_error(compiler):
    table = nn.Embedding(4, 2)
    fast = compiler(lambda picks: table(picks) * 2)
    fast(torch.tensor([0, 3]))
    for pick in (4, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, pick]))
    assert compiler.parts == [["embedding", "mul"]]


def test_torch_runs_a_part_that_cannot_be_compiled(monkeypatch):
    def refuse(source, options):
        raise tircost.TircostError("no linker")

    def model(x):
        x += 1
        return functional.relu(x * 2, inplace=True).add_(1)

    monkeypatch.setattr(libraries, "build", refuse)
    fast, x = torch.compile(model, backend=backend), torch.zeros(2)
    with pytest.warns(UserWarning, match="no linker"):
        assert fast(x).tolist() == [3, 3]
    assert fast(x).tolist() == [5, 5] and x.tolist() == [2, 2]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option freez"):
        torch.compile(lambda x: x + 1, backend=backend, options={"freez": True})(torch.ones(1))


def test_threads_and_a_forked_child_share_one_compiled_module(compiler):
    fast = compiler(lambda x: (x + 1) * x)

    def calls(seed):
        inputs = torch.randn(50, 64, generator=torch.Generator().manual_seed(seed))
        return all(torch.allclose(fast(x), (x + 1) * x) for x in inputs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(calls, range(4)))
    assert compiler.parts and not compiler.left
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(not calls(5)), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


PADDED = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDED}),
        ({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDED.flip(1)}),  # Some rows see no key.
    ],
)
def test_an_encoder_layer_of_torch_s_own_is_one_part(options, masks, compiler):
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options).eval(), torch.randn(2, 5, 8)
    for each in layer.parameters():
        each.normal_(0, 0.5)
    assert_close(compiler(layer)(x, **masks), layer(x, **masks), equal_nan=True)
    assert not compiler.left and "_transformer_encoder_layer_fwd" in compiler.parts[0]


@pytest.mark.parametrize("is_self", [True, False])
@pytest.mark.parametrize(
    "options", [{"need_weights": False, "attn_mask": CAUSAL}, {"key_padding_mask": PADDED}]
)
def test_so_is_its_multi_head_attention_with_or_without_the_weights(is_self, options, compiler):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)
    layer.in_proj_bias.normal_()
    other = x if is_self else torch.randn(2, 5, 8)
    assert_close(compiler(layer)(x, other, other, **options), layer(x, other, other, **options))
    assert not compiler.left and len(compiler.parts) == 1


def test_the_functions_of_embeddings_flows_and_graphs_are_compiled(compiler):
    def function(x, grid, places):
        return [
            functional.normalize(x, dim=1),
            functional.cosine_similarity(x, x.flip(0)),
            functional.adaptive_avg_pool2d(x, (3, 4)),
            functional.adaptive_max_pool2d(x, (3, 4)),
            functional.grid_sample(x.repeat(1, 3, 1, 1), grid, align_corners=False),
            functional.grid_sample(x.repeat(1, 3, 1, 1), grid, padding_mode="border", align_corners=True),
            functional.pad(x, (2, 1, 0, 3), "circular"),
            functional.one_hot(places, 4),
            torch.cdist(x, x.flip(3), p=1),
            *(
                functional.interpolate(x, (3, 9), mode=each, antialias=True)
                for each in ("bilinear", "bicubic")
            ),
            functional.interpolate(x, scale_factor=0.45, mode="bicubic", antialias=True),
            x.scatter_reduce(0, places[:, :1, :1, :1].clamp(max=1).expand_as(x), x * 2, "amin"),
            x.unfold(2, 3, 2) + 1,
            x.diagonal(-1, 1, 3).cumprod(-1),
            x.masked_scatter(x > 0, x.flip(1)),
            *(x.scatter_reduce(3, places, x * 2, kind, include_self=False) for kind in ("mean", "amax")),
        ]

    x, grid, places = torch.randn(2, 3, 5, 7), torch.randn(2, 4, 4, 2), torch.randint(4, (2, 3, 5, 6))
    grid[0, 0, :, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    assert_close(compiler(function)(x, grid, places), function(x, grid, places), equal_nan=True)
    assert not compiler.left and compiler.library_calls == 1


@pytest.mark.parametrize(("queries", "keys"), [pytest.param(601, 601, marks=pytest.mark.slow), (520, 300)])
def test_a_long_causal_attention_passes_its_check(queries, keys):
    """torch skips blocks of hidden keys, so a NaN among their values does not reach the first queries."""

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    given, reports = [torch.randn(1, 2, each, 8) for each in (queries, keys, keys)], []
    fast = torch.compile(
        attend, backend=backend, options={"show": False, "cores": 1, "report": reports.append}
    )
    assert_close(fast(*given), attend(*given))
    assert not reports[0].fallbacks


@pytest.mark.parametrize("is_module", [False, True])
def test_the_bounds_leave_room_for_an_attention_s_scores(is_module, compiler, monkeypatch):
    """They are inside one call. Without them a tiny layer got bounds at which its check took 20 GB."""
    monkeypatch.setattr(bounds, "_LARGEST_TENSOR", 2**14)
    attend = nn.MultiheadAttention(8, 8).eval() if is_module else functional.scaled_dot_product_attention
    query, key = (torch.randn((length, 2, 8) if is_module else (2, length, 8)) for length in (3, 5))
    assert_close(compiler(attend, dynamic=True)(query, key, key), attend(query, key, key))
    highs = [each.high for name, each in compiler.reports[0].ranges.items() if not name.endswith("[2]")]
    assert len(highs) == 3 and math.prod(highs) <= 2**14


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_a_size_that_varies_may_grow_twice(in_two_steps, compiler):
    """TVM's concatenation gave the size `n + 1 + 1`, which its fusion then failed to match with `n + 2`."""

    def extended(x):
        norms, ones = x.sum(1, keepdim=True), torch.ones_like(x[:, :1])
        parts = [torch.cat([x * 2, norms], 1), ones] if in_two_steps else [x * 2, norms, ones]
        return torch.cat(parts, 1)

    def model(a, b):
        return (extended(a) @ extended(b).T).relu()

    a, b = torch.randn(5, 3), torch.randn(4, 3)
    assert_close(compiler(model, dynamic=True)(a, b), model(a, b))
    assert not compiler.left


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_has_stayed_in_its_place_is_still_read_at_each_call(compiler, monkeypatch, dtype):
    monkeypatch.setattr(tracing, "_HAS_MATRIX_UNIT", False)
    model, x = nn.Linear(4, 4).to(dtype), torch.ones(2, 4, dtype=dtype)
    fast = compiler(model)
    for step in range(6):
        if step == 4:
            model.weight.data = model.weight.data.clone()
        model.weight.data += 1
        assert_close(fast(x), model(x))
    assert compiler.library_calls == 6


@pytest.mark.parametrize("queries", [1, 3])
def test_heads_that_share_their_keys_read_them_in_place(compiler, monkeypatch, queries):
    def attend(q, k, v):
        shared = [each[:, :, None].expand(2, 2, 3, -1, 4).flatten(1, 2) for each in (k, v)]
        tiled = k[:, None].expand(2, 3, 2, -1, 4).flatten(1, 2)  # Its heads come in another order.
        own = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return own, functional.scaled_dot_product_attention(q, *shared), q @ tiled.mT

    kernels, fuse = [], pipeline.fuse

    def watched(*args):
        mod = fuse(*args)
        kernels.extend(each.name_hint for each in mod.functions)
        return mod

    monkeypatch.setattr(pipeline, "fuse", watched)
    fast, q = compiler(attend), torch.randn(2, 6, queries, 4).half()
    for keys in (17, 19, 30):
        k, v = torch.randn(2, 2, keys, 4).half(), torch.randn(2, 2, keys, 4).half()
        assert_close(fast(q, k, v), attend(q, k, v), rtol=4e-3, atol=4e-3)
    assert compiler.library_calls == 3 and sum("broadcast_to" in each for each in kernels) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_rounded_where_torch_rounds_them(compiler, monkeypatch, dtype):
    def model(x, at):
        return x % 0.3, torch.fmod(x, 0.3), x * 0.3, x.index_put((at,), x, accumulate=True), x.prod()

    monkeypatch.setattr(tracing, "_HAS_MATRIX_UNIT", False)
    given = torch.tensor([3, 6, 7.5, 100], dtype=dtype), torch.zeros(4, dtype=torch.int64)
    assert_close(compiler(model)(*given), model(*given), rtol=0, atol=0)
    assert compiler.left == ["index_put", "prod"]


def test_a_later_process_takes_a_part_from_the_cache_unless_its_types_differ(monkeypatch, tmp_path):
    def is_above(x):
        return x > 2**24 + 0.5  # In torch's default type.

    monkeypatch.setenv("TIRCOST_CACHE_DIR", str(tmp_path))
    fused, fuse, x = [], pipeline.fuse, torch.arange(2**24, 2**24 + 3)
    monkeypatch.setattr(pipeline, "fuse", lambda *args: fused.append(1) or fuse(*args))
    for default, builds in ((torch.float32, 1), (torch.float32, 1), (torch.float64, 2)):
        torch._dynamo.reset()
        libraries._libraries.clear()
        torch.set_default_dtype(default)
        try:
            assert_close(torch.compile(is_above, backend=backend, options={"show": False})(x), is_above(x))
        finally:
            torch.set_default_dtype(torch.float32)
        assert len(fused) == builds


def test_a_convolution_whose_weight_is_no_parameter_is_not_rejected(recwarn):
    x, weight = torch.randn(1, 2, 6, 6), torch.randn(3, 2, 3, 3)
    fast = torch.compile(
        lambda x, w: functional.conv2d(x, w, padding=1), backend=backend, options={"show": False}
    )
    assert_close(fast(x, weight), functional.conv2d(x, weight, padding=1))
    assert not [each for each in recwarn if "tircost leaves" in str(each.message)]
