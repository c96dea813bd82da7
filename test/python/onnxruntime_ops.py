"""Small graphs of the ops that only ONNX Runtime defines, each with what it must give."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from torch.nn import functional

SIZES = {"n": 2, "t": 5, "m": 2, "c": 6}
SCHEMAS = {schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"}


@dataclass
class Graph:
    """Without a `formula`, onnxruntime is the oracle. Inputs that are not `given` are random."""

    inputs: str
    nodes: str
    formula: Callable | None = None
    outputs: str = "float[] y"
    given: dict = field(default_factory=dict)
    opset: int = 21

    def load(self):
        """`ms.` stands for the domain. Defaults are written out, as in the files that onnxruntime saves."""
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}, "com.microsoft" : 1]>'
        nodes = self.nodes.replace("ms.", "com.microsoft.")
        model = onnx.parser.parse_model(f"{header} m ({self.inputs}) => ({self.outputs}) {{ {nodes} }}")
        for node in model.graph.node:
            schema = node.domain and SCHEMAS.get(node.op_type)
            for name, declared in schema.attributes.items() if schema else []:
                default = onnx.AttributeProto.FromString(declared._default_value)
                if default.type and all(name != attribute.name for attribute in node.attribute):
                    node.attribute.append(default)
        return model

    def make_inputs(self):
        rng, inputs = np.random.default_rng(0), {}
        for value in self.load().graph.input:
            shape = [SIZES.get(dim.dim_param, dim.dim_value) for dim in value.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            drawn = rng.normal(0, 0.5, shape) if dtype.kind == "f" else rng.integers(3, size=shape)
            inputs[value.name] = np.asarray(self.given.get(value.name, drawn), dtype)
        return inputs


def attend(q, k, v, **options):
    """Of [batch, position, head, size]."""
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)


def normed_attention(q, k, v, last, total, q_norm, k_norm):
    q, k, v = (x.unflatten(2, (-1, 16)) for x in (q, k, v))
    q, k = functional.rms_norm(q, [16], q_norm, 0.1), functional.rms_norm(k, [16], k_norm, 0.3)
    return attend(q, k, v, is_causal=True, enable_gqa=True)


def t5_bias(bidirectional):
    def formula(table, length):
        from transformers.models.t5.modeling_t5 import T5Attention

        ahead = torch.arange(length) - torch.arange(length)[:, None]
        return table.reshape(1, 3, 32)[..., T5Attention._relative_position_bucket(ahead, bidirectional, 32, 128)]

    node = f"y = ms.RelativePositionBias <max_distance = 128, is_bidirectional = {int(bidirectional)}> (x, l, l)"
    return Graph("float[32, 3] x, int64 l", node, formula, given={"l": 140})


def group_norm(x, scale, shift):
    return functional.group_norm(x.movedim(3, 1), 2, scale, shift).movedim(1, 3)


def grouped_query(attributes="", past=0, new=5, lengths=(5, 5), more="", rest="", **given):
    inputs = f"""float[n, {new}, 96] x, float[n, 1, {past}, 16] k, float[n, 1, {past}, 16] v, int32[n] last,
        int32 total, float[16, 8] cos, float[16, 8] sin {more}"""
    node = f"""y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 1 {attributes}>
        (x, "", "", k, v, last, total, cos, sin {rest})"""
    return Graph(inputs, node, given={"last": np.array(lengths) - 1, "total": past + new} | given)


def borrowed_cache(queries):
    inputs = f"""float[n, {queries}, 64] q, float[n, 0, 16] none, float[n, 1, 6, 16] k, float[n, 1, 6, 16] v,
        int32[n] last, int32 total, float[16, 8] cos, float[16, 8] sin"""
    node = """y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 1, do_rotary = 1>
        (q, none, none, k, v, last, total, cos, sin)"""
    return Graph(inputs, node, given={"last": [5, 5], "total": 6})


def linear_attention(queries, keys, rule="gated_delta"):
    """With four value heads."""
    inputs = f"""float[n, t, {3 * queries}] q, float[n, t, {3 * keys}] k, float[n, t, 8] v, float[n, 4, 3, 2] past,
        float[n, t, 4] a, float[4] shift, float[4] scale, float[n, t, 4] b"""
    nodes = f"""decay, beta = ms.LinearAttentionGate (a, shift, scale, b)
        y, state = ms.LinearAttention <q_num_heads = {queries}, kv_num_heads = 4, update_rule = "{rule}">
            (q, k, v, past, decay, beta)"""
    return Graph(inputs, nodes)


def fused_gemm(activation, parameters=""):
    node = f'y = ms.FusedGemm <activation = "{activation}" {parameters}> (a, b, c)'
    return Graph("float[n, 4] a, float[4, 3] b, float[3] c", node)


def experimental(node):
    return Graph("float[n, 3, 6, 7] x", f"y = {node} (x)", opset=8)


LATER_TOKEN = {"past": 6, "new": 1, "lengths": (7, 4)}
POSITIONS = {"more": ", int64[n, ?] positions", "rest": ", positions"}

FORWARD = {
    "grouped_query_prompt": grouped_query(", do_rotary = 1"),
    "grouped_query_looking_ahead": grouped_query(", causal = 0"),
    "grouped_query_looking_ahead_later": grouped_query(", causal = 0", **LATER_TOKEN),
    "grouped_query_at_positions": grouped_query(", do_rotary = 1", **POSITIONS, **LATER_TOKEN, positions=[[9], [2]]),
    "grouped_query_prompt_at_positions": grouped_query(
        ", do_rotary = 1", **POSITIONS, positions=[[3, 4, 0, 1, 2], [1, 1, 0, 1, 2]]
    ),
    "grouped_query_with_a_bias": grouped_query(", softcap = 0.5", more=", float[1, 4, 5, 5] b", rest=', "", b'),
    "grouped_query_with_a_bias_later": grouped_query(more=", float[n, 1, 1, 7] b", rest=', "", b', **LATER_TOKEN),
    "grouped_query_with_sinks": grouped_query(", local_window_size = 3", more=", float[4] s", rest=', "", "", s'),
    "prompt_in_a_borrowed_cache": borrowed_cache(queries=6),
    "token_in_a_borrowed_cache": borrowed_cache(queries=1),
    "grouped_query_smoothed": grouped_query(", smooth_softmax = 1"),
    "grouped_query_with_norms": Graph(
        "float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v, int32[n] last, int32 total, float[16] a, float[16] b",
        """y = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, qk_norm_epsilon = 0.1, k_norm_epsilon = 0.3>
            (q, k, v, "", "", last, total, "", "", "", "", "", "", "", a, b)""",
        normed_attention,
        given={"last": [4, 4], "total": 5},
    ),
    "packed_queries": Graph(
        "float[n, t, 2, 3, 4] x", "y = ms.MultiHeadAttention <num_heads = 2> (x)", lambda x: attend(*x.unbind(3))
    ),
    "packed_keys": Graph(
        "float[n, 3, 8] q, float[n, t, 2, 2, 4] x",
        "y = ms.MultiHeadAttention <num_heads = 2> (q, x)",
        lambda q, x: attend(q.unflatten(2, (2, 4)), *x.unbind(3)),
    ),
    "separate_keys": Graph(
        "float[n, 3, 8] q, float[n, t, 8] k, float[n, t, 6] v, float[22] b",
        "y = ms.MultiHeadAttention <num_heads = 2, mask_filter_value = -100.0> (q, k, v, b)",
    ),
    "projected_attention": Graph(
        "float[n, t, 6] x, float[6, 24] w, float[24] b, int32[n] lengths",
        "y = ms.Attention <num_heads = 2, past_present_share_buffer = 1> (x, w, b, lengths)",
        given={"lengths": [5, 2]},
    ),
    "rotary": Graph(
        "float[n, t, 16] x, int64[n, t] positions, float[9, 4] cos, float[9, 4] sin",
        "y = ms.RotaryEmbedding <is_packed_batching = 0, scale = 1.0> (x, positions, cos, sin)",
    ),
    "gemma_rotary": Graph(
        "float[n, t, 4] a, float[n, 3, t, 4] q, float[n, 3, t, 4] qr, float[n, 3, t, 4] k, float[n, 3, t, 4] kr",
        "q2, k2 = ms.GemmaRotaryEmbedding (a, q, qr, k, kr) y = Sub (q2, k2)",
        lambda a, q, qr, k, kr: (q - k) * a.cos()[:, None] + (qr - kr) * a.sin()[:, None],
    ),
    "t5_encoder_bias": t5_bias(True),
    "t5_decoder_bias": t5_bias(False),
    "product_and_gelu": Graph(
        "float[n, t, 4] x, float[4, 3] w, float[3] b",
        "y = ms.GemmFastGelu (x, w, b)",
        lambda x, w, b: functional.gelu(x @ w + b, approximate="tanh"),
    ),
    "bias_of_each_sample": Graph(
        "float[n, 3, 4, t] x, float[n, 1, 1, t] b",
        "y = ms.BiasSoftmax <axis = 3, is_inner_broadcast = 1> (x, b)",
        lambda x, b: (x + b).softmax(3),
    ),
    "bias_of_all_samples": Graph(
        "float[n, 3, 4, t] x, float[1, 3, 4, t] b",
        "y = ms.BiasSoftmax <axis = 2, is_inner_broadcast = 0> (x, b)",
        lambda x, b: (x + b).flatten(2).softmax(2).view_as(x),
    ),
    "channels_last_convolution": Graph(
        "float[n, t, 6, 4] x, float[6, 3, 2, 2] w, float[6] b",
        "y = ms.NhwcConv <group = 2, strides = [2, 1], pads = [1, 0, 1, 0], kernel_shape = [3, 2]> (x, w, b)",
        lambda x, w, b: torch.conv2d(x.movedim(3, 1), w.movedim(3, 1), b, (2, 1), (1, 0), groups=2).movedim(1, 3),
    ),
    "group_norm": Graph(
        "float[n, t, 3, c] x, float[6] scale, float[6] shift",
        "y = ms.GroupNorm <groups = 2, activation = 1> (x, scale, shift)",
        lambda *inputs: functional.silu(group_norm(*inputs)),
    ),
    "group_norm_with_channels_first": Graph(
        "float[n, 6, t, 3] x, float[6] scale, float[6] shift",
        "y = ms.GroupNorm <groups = 3, activation = 0, channels_last = 0, epsilon = 0.1> (x, scale, shift)",
        lambda x, scale, shift: functional.group_norm(x, 3, scale, shift, 0.1),
    ),
    "group_norm_of_a_sum": Graph(
        "float[n, t, 3, 6] x, float[6] scale, float[6] shift, float[n, 6] skip, float[6] b",
        "normal, sum = ms.SkipGroupNorm <groups = 2, activation = 0> (x, scale, shift, skip, b) y = Mul (normal, sum)",
        lambda x, scale, shift, skip, b: (total := x + skip[:, None, None] + b) * group_norm(total, scale, shift),
    ),
    "gated_norm": Graph("float[n, t, 8] x, float[4] w, float[n, t, 8] z", "y = ms.GatedRMSNorm (x, w, z)"),
    "norm_gated_by_a_sigmoid": Graph(
        "float[n, 4] x, float[4] w, float[n, 4] z", 'y = ms.GatedRMSNorm <activation = "sigmoid"> (x, w, z)'
    ),
    "causal_convolution": Graph(
        "float[n, 3, t] x, float[3, 1, 3] w, float[3] b, float[n, 3, 4] past",
        'y, state = ms.CausalConvWithState <activation = "silu", dilation = 2> (x, w, b, past)',
    ),
    "linear_attention_of_more_queries": linear_attention(8, 4),
    "linear_attention_of_fewer_queries": linear_attention(2, 4),
    "linear_attention_of_fewer_keys": linear_attention(4, 2, "gated"),
    "linear_attention_of_more_values": linear_attention(2, 2),
    "product_and_elu": fused_gemm("Elu", ", activation_alpha = 0.3"),
    "product_and_selu": fused_gemm("Selu", ", activation_alpha = 1.0, activation_gamma = 2.0"),
    "product_and_softsign": fused_gemm("Softsign"),
    "product_and_scaled_tanh": fused_gemm("ScaledTanh", ", activation_alpha = 2.0, activation_beta = 0.7"),
    "convolution_and_clip": Graph(
        "float[n, 2, 5, 5] x, float[3, 2, 2, 2] w",
        'y = ms.FusedConv <activation = "Clip", activation_params = [-3.0, 0.0], kernel_shape = [2, 2]> (x, w)',
    ),
    "convolution_and_sum": Graph(
        "float[n, 2, 5, 5] x, float[3, 2, 2, 2] w, float[3] b, float[n, 3, 4, 4] z", "y = ms.FusedConv (x, w, b, z)"
    ),
    "transposed_product": Graph(
        "float[n, 4, 3] a, float[5, 4] b", "y = ms.FusedMatMul <transA = 1, transB = 1> (a, b)"
    ),
    "gather": Graph("float[3, 3, t] x, int64[n, 2] at", "y = ms.GatherND (x, at)"),
    "triangle": Graph("float[n, t, 4] x, int64 k", "y = ms.Trilu <upper = 0> (x, k)"),
    "sampling": Graph("float[n, 2, 4, 5] x, float[n, 3, 2, 2] grid", "y = ms.GridSample (x, grid)"),
    "wide_quantized_weight": Graph(
        "float[n, 4] x, uint16[4, 3] w",
        """step = Constant <value_floats = [0.5, 0.25, 2.0]> ()
        floats = ms.DequantizeLinear (w, step) y = MatMul (x, floats)""",
    ),
    "affine": experimental("Affine <alpha = 2.0, beta = 0.5>"),
    "scale": experimental("Scale <scale = 3.0>"),
    "scaled_tanh": experimental("ScaledTanh <alpha = 2.0, beta = 0.5>"),
    "parametric_softplus": experimental("ParametricSoftplus <alpha = 2.0, beta = 0.5>"),
    "image_scaler": experimental("ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]>"),
    "crop": experimental("Crop <border = [1, 2, 3, 0]>"),
    "crop_to_a_size": experimental("Crop <border = [1, 2, 0, 0], scale = [3, 4]>"),
    "dynamic_slice": Graph(
        "float[n, 6] x",
        """a = Constant <value = int64[1] {1}> () z = Constant <value = int64[1] {-2}> ()
        y = DynamicSlice (x, a, z, a)""",
        opset=9,
    ),
    "scaled_sum": Graph(
        "float[n, 3] a, float[n, 3] b",
        """twice, half = ms.BatchScale <scale_0 = 2.0, scale_1 = 0.5> (a)
        y = ms.ScaledSum <scale_0 = 1.0, scale_1 = 3.0, scale_2 = -1.0> (twice, b, half)""",
        lambda a, b: 1.5 * a + 3 * b,
    ),
    "tokens_without_padding": Graph(
        "float[n, t, 3] x, int64[4] real",
        """tokens, dims = ms.FlattenAndUnpad (x, real) waves = Cos (tokens)
        y = ms.PadAndUnflatten (waves, real, dims)""",
        lambda x, real: x.cos() * torch.isin(torch.arange(10), real).view(2, 5, 1),
        given={"real": [0, 1, 5, 8]},
    ),
    "sum_of_chosen_rows": Graph(
        "float[n, t, 3] x, int64[2] rows",
        """chosen = ms.ShrunkenGather <axis = 1> (x, rows) axes = Constant <value_ints = [1]> ()
        y = ms.ReduceSumTraining <keepdims = 0> (chosen, axes)""",
        lambda x, rows: x[:, rows].sum(1),
    ),
}


def lstm(x, w, r, b, h, c):
    """ONNX orders the gates input, output, forget, candidate."""
    weights = [weight.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1) for weight in (w[0], r[0], *b[0].chunk(2))]
    y, h, c = torch.lstm(x, (h, c), weights, True, 1, 0.0, False, False, False)
    return y[:, None], h, c


def gru(x, w, r, b, h):
    """ONNX has the update gate before the reset gate."""
    weights = [weight.unflatten(0, (3, -1))[[1, 0, 2]].flatten(0, 1) for weight in (w[0], r[0], *b[0].chunk(2))]
    y, h = torch.gru(x, h, weights, True, 1, 0.0, False, False, False)
    return y[:, None], h


def backward(inputs, nodes, formula, gradients="float[] dx", **given):
    """Inputs named `dy...` are the gradients of what `formula` makes of the others. Output `dNAME` is that by NAME."""
    return Graph(inputs, nodes, formula, gradients, given)


IMAGE = "float[n, 3, 6, 5]"
POOL = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 0]"
RECURRENT = "float[] dx, float[] dw, float[] dr, float[] db, float[] dh"

BACKWARD = {
    "leaky_relu": backward(
        "float[n, 4] x, float[n, 4] dy",
        "y = LeakyRelu <alpha = 0.2> (x) dx = ms.LeakyReluGrad <alpha = 0.2> (dy, y)",
        lambda x: functional.leaky_relu(x, 0.2),
    ),
    "quick_gelu": backward(
        "float[n, 4] x, float[n, 4] dy",
        "dx = ms.QuickGeluGrad <alpha = 1.5> (dy, x)",
        lambda x: x * (1.5 * x).sigmoid(),
    ),
    "quotient": backward(
        "float[n, 1, 3] a, float[t, 1] b, float[n, t, 3] dy",
        "da, db = ms.DivGrad (dy, a, b)",
        torch.div,
        "float[] da, float[] db",
    ),
    "quotient_of_two_lengths": backward(
        "float[n] a, float[m] b, float[n] dy", "da, db = ms.DivGrad (dy, a, b)", torch.div, "float[] da, float[] db"
    ),
    "softmax_without_dropout": backward(
        "float[n, 3, t] x, float[1, 1, t] b, float[n, 3, t] dy",
        """none = Constant <value_float = 0.0> ()
        kept, mask, y = ms.BiasSoftmaxDropout <axis = 2, is_inner_broadcast = 0, seed = 1> (x, b, none)
        dx = ms.SoftmaxDropoutGrad <axis = 2> (dy, mask, y, none)""",
        lambda x, b: (x + b).softmax(2),
    ),
    "softmax_and_a_mask": backward(
        "float[n, 3, t] x, bool[n, 3, t] mask, float[n, 3, t] dy",
        """ratio = Constant <value_float = 0.2> () y = Softmax (x)
        dx = ms.SoftmaxDropoutGrad <axis = 2> (dy, mask, y, ratio)""",
        lambda x, mask: x.softmax(2) * mask / 0.8,
    ),
    "inverted_layer_norm": backward(
        "float[n, t, 4] x, float[4] w, float[4] b, float[n, t, 4] dy",
        """y, mean, inverse = LayerNormalization (x, w, b)
        dx, dw, db = ms.InvertibleLayerNormalizationGrad (dy, y, w, b, inverse)""",
        lambda x, w, b: functional.layer_norm(x, [4], w, b),
        "float[] dx, float[] dw, float[] db",
    ),
    "batch_norm": backward(
        f"{IMAGE} x, float[3] w, float[3] b, float[3] old, {IMAGE} dy",
        """y, new_mean, new_variance, mean, inverse = ms.BatchNormInternal <epsilon = 0.1> (x, w, b, old, old)
        dx, dw, db = ms.BatchNormalizationGrad <epsilon = 0.1> (dy, x, w, mean, inverse)""",
        lambda x, w, b, old: functional.batch_norm(x, None, None, w, b, True, eps=0.1),
        "float[] dx, float[] dw, float[] db",
    ),
    "elements": backward(
        "float[n, t] x, int64[n, 4] at, float[n, 4] dy",
        "shape = Shape (x) dx = ms.GatherElementsGrad <axis = 1> (dy, shape, at)",
        lambda x, at: x.gather(1, at),
    ),
    "tuples": backward(
        "float[n, t, 3] x, int64[n, 4, 1] at, float[n, 4, 3] dy",
        "shape = Shape (x) dx = ms.GatherNDGrad <batch_dims = 1> (shape, at, dy)",
        lambda x, at: x.take_along_dim(at, 1),
    ),
    "tuples_of_a_given_shape": backward(
        "float[n, t] x, int64[2] shape, int64[4, 1] at, float[4, t] dy",
        "dx = ms.GatherNDGrad (shape, at, dy)",
        lambda x, shape, at: x[at[:, 0]],
        shape=[2, 5],
        at=[[0], [1], [1], [0]],
    ),
    "convolution": backward(
        "float[n, 6, 9] x, float[3, 2, 3] w, float[3] b, float[n, 3, 4] dy",
        "dx, dw, db = ms.ConvGrad <group = 3, strides = [2], dilations = [2], pads = [1, 1]> (dy, x, w)",
        lambda *inputs: torch.conv1d(*inputs, groups=3, stride=2, dilation=2, padding=1),
        "float[] dx, float[] dw, float[] db",
    ),
    "transposed_convolution": backward(
        "float[n, 4, 3] x, float[4, 3, 3] w, float[6] b, float[n, 6, 6] dy",
        "dx, dw, db = ms.ConvTransposeGrad <group = 2, strides = [2], pads = [1, 1], output_padding = [1]> (dy, x, w)",
        lambda *inputs: torch.conv_transpose1d(*inputs, groups=2, stride=2, padding=1, output_padding=1),
        "float[] dx, float[] dw, float[] db",
    ),
    **{
        f"average_pool_{count}": backward(
            f"{IMAGE} x, float[n, 3, 3, 4] dy",
            f"dx = AveragePoolGrad <{POOL}, count_include_pad = {count}> (dy)",
            lambda x, count=count: functional.avg_pool2d(x, (3, 2), (2, 1), (1, 0), count_include_pad=bool(count)),
            f"{IMAGE} dx",
        )
        for count in (0, 1)
    },
    **{
        f"max_pool_{order}": backward(
            f"{IMAGE} x, float[n, 3, 3, 4] dy",
            f"""y, at = MaxPool <{POOL}, storage_order = {order}> (x)
            dx = MaxPoolGrad <{POOL}, storage_order = {order}> (dy, at)""",
            lambda x: functional.max_pool2d(x, (3, 2), (2, 1), (1, 0)),
            f"{IMAGE} dx",
        )
        for order in (0, 1)
    },
    "resize_by_scales": backward(
        f"{IMAGE} x, float[n, 3, 12, 7] dy",
        """scales = Constant <value_floats = [1.0, 1.0, 2.0, 1.5]> ()
        dx = ms.ResizeGrad <mode = "linear"> (dy, x, "", scales)""",
        lambda x: functional.interpolate(x, scale_factor=(2, 1.5), mode="bilinear"),
    ),
    "resize_to_sizes": backward(
        f"{IMAGE} x, float[n, 3, 4, 9] dy",
        'dx = ms.ResizeGrad <mode = "cubic", coordinate_transformation_mode = "align_corners", axes = [2, 3]> (dy, x)',
        lambda x: functional.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
    ),
    "lstm": backward(
        """float[t, n, 4] x, float[1, 12, 4] w, float[1, 12, 3] r, float[1, 24] b, float[1, n, 3] h, float[1, n, 3] c,
        float[t, 1, n, 3] dy, float[1, n, 3] dy_h, float[1, n, 3] dy_c""",
        """y, y_h, y_c, cells, gates = ms.LSTMTraining <hidden_size = 3> (x, w, r, b, "", h, c)
        dx, dw, dr, db, dh, dc = ms.LSTMGrad <hidden_size = 3> (x, w, r, "", h, c, y, cells, gates, dy, dy_h, dy_c)""",
        lstm,
        f"{RECURRENT}, float[] dc",
    ),
    "gru": backward(
        """float[t, n, 4] x, float[1, 9, 4] w, float[1, 9, 3] r, float[1, 18] b, float[1, n, 3] h,
        float[t, 1, n, 3] dy, float[1, n, 3] dy_h""",
        """y, y_h, gates = ms.GRUTraining <hidden_size = 3, linear_before_reset = 1> (x, w, r, b, "", h)
        dx, dw, dr, db, dh = ms.GRUGrad <hidden_size = 3, linear_before_reset = 1>
            (x, w, r, b, "", h, y, gates, dy, dy_h)""",
        gru,
        RECURRENT,
    ),
}
