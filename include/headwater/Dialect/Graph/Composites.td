// Ops that have a library call or a better gradient than their decomposition.

#ifndef HEADWATER_DIALECT_GRAPH_COMPOSITES_TD
#define HEADWATER_DIALECT_GRAPH_COMPOSITES_TD

include "headwater/Dialect/Graph/GraphBase.td"

class Graph_CompositeOp<string mnemonic, list<Trait> traits = []>
    : Graph_PureOp<mnemonic, traits # [Graph_Composite]>;

def Graph_GeluOp
    : Graph_CompositeOp<"gelu", [Graph_Pointwise, SameOperandsAndResultType]> {
  let summary = "x * P(X <= x), or its approximation through tanh";
  let arguments = (ins Graph_FloatArray:$input, UnitAttr:$approximate);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Graph_GeluSlopeOp : Graph_CompositeOp<"gelu_slope", [
    Graph_Pointwise, SameOperandsAndResultType]> {
  let summary = "The derivative of `graph.gelu`";
  let arguments = (ins Graph_FloatArray:$input, UnitAttr:$approximate);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Graph_DropoutOp : Graph_CompositeOp<"dropout", [
    Graph_Pointwise, AllTypesMatch<["input", "result"]>,
    Graph_BoolsLike<"result", "keep">]> {
  let summary = "keep ? input / (1 - ratio) : 0";
  let arguments = (ins Graph_FloatArray:$input, Graph_BoolArray:$keep,
                       Graph_Double:$ratio);
  let assemblyFormat = "$input `,` $keep `,` $ratio attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Graph_SoftmaxOp
    : Graph_CompositeOp<"softmax", [SameOperandsAndResultType]> {
  let summary = "The softmax along an axis, or its logarithm";
  let arguments = (ins Graph_FloatArray:$input, Graph_Int:$axis, UnitAttr:$log);
  let assemblyFormat = "$input `axis` $axis attr-dict `:` type($result)";
}

def Graph_NormalizeOp
    : Graph_CompositeOp<"normalize", [AllTypesMatch<["input", "result"]>]> {
  let summary = "The core of the layer, RMS, group, instance and batch norms";
  let description = [{
        x       = center ? input - mean(input) : input
        inverse = 1 / sqrt(mean(x * x) + epsilon)
        result  = x * inverse

    Means are over `axes`, which increase, and which `inverse` lacks. A norm's
    scale and shift are ordinary ops on the result.
  }];
  let arguments = (ins Graph_FloatArray:$input, DenseI64ArrayAttr:$axes,
                       Graph_Double:$epsilon, UnitAttr:$center);
  let results = (outs Graph_FloatArray:$result, Graph_FloatArray:$inverse);
  let assemblyFormat = [{
    $input $axes `,` $epsilon attr-dict `:` type($result) `,` type($inverse)
  }];
}

def Graph_CrossEntropyOp : Graph_CompositeOp<"cross_entropy"> {
  let summary = "Each row's loss: log_sum_exp(logits) - logits[label]";
  let description = [{
    The classes are the last axis of the logits. The i64 labels and the result
    have the other axes. A row whose label is `ignoreIndex` gives 0; any other
    label that is not a class is a fault. Class weights and the mean are
    ordinary ops on the result.
  }];
  let arguments = (ins Graph_FloatArray:$logits, Graph_IntArray:$labels,
                       OptionalAttr<Graph_Int>:$ignoreIndex);
  let assemblyFormat = [{
    $logits `,` $labels (`ignore` $ignoreIndex^)? attr-dict `:` type($logits)
    `,` type($labels) `->` type($result)
  }];
}

def Graph_LiveIndexOp : Graph_CompositeOp<"live_index", [
    AllTypesMatch<["index", "result"]>, Graph_BoolsLike<"result", "live">]> {
  let summary = "The index, with a promise about the gathers that take it";
  let description = [{
    Where `live` holds, the indices are distinct and not negative. What is read
    at the others has no effect on any result. So the gradient of such a gather
    has nothing to add up, and is a gather too.
  }];
  let arguments = (ins Graph_IntArray:$index, Graph_BoolArray:$live);
  let assemblyFormat = "$index `,` $live attr-dict `:` type($result)";
  let hasVerifier = 0;
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

defvar kAttentionOperands = (ins
  Graph_FloatArray:$query, Graph_FloatArray:$key, Graph_FloatArray:$value,
  Optional<Graph_FloatArray>:$bias, Optional<Graph_BoolArray>:$mask,
  Optional<Graph_BoolArray>:$keep, Optional<Graph_IntArray>:$keyLengths,
  Optional<Graph_IntArray>:$firstKeys, Optional<Graph_IntArray>:$queryStarts,
  Optional<Graph_IntArray>:$keyStarts, Optional<Graph_FloatArray>:$sinks);

defvar kAttentionAttributes = (ins
  Graph_Double:$scale, OptionalAttr<Graph_Double>:$maskValue,
  UnitAttr:$zeroEmptyRows, UnitAttr:$causal,
  OptionalAttr<DenseF32ArrayAttr>:$alibiSlopes,
  DefaultValuedAttr<Graph_Double, "0.0">:$dropoutRatio,
  OptionalAttr<Graph_Int>:$dropoutStream,
  OptionalAttr<Graph_Extents>:$maxLengths,
  OptionalAttr<Graph_Extent>:$unpadded, OptionalAttr<Graph_Extents>:$window);

defvar kAttentionFormat = [{
  $query `,` $key `,` $value (`bias` $bias^)? (`mask` $mask^)? (`keep` $keep^)?
  (`key_lengths` $keyLengths^)? (`first_keys` $firstKeys^)?
  (`query_starts` $queryStarts^)? (`key_starts` $keyStarts^)?
  (`sinks` $sinks^)?
}];

def Graph_AttentionOp
    : Graph_CompositeOp<"attention", [AttrSizedOperandSegments]> {
  let summary = "Scaled dot-product attention";
  let description = [{
    Query, key, value and result are [batch, position, head, element]. Key and
    value may have fewer heads, each of which serves consecutive query heads.
    Scores, `bias`, `mask` and `keep` are [batch, head, query, key], and the
    bias may have 1 for either of the first two.

        scores = scale * query . key + bias
        scores = mask ? scores : maskValue
        p      = softmax(scores), or 0 where that is NaN if `zeroEmptyRows`
        result = dropout(p, keep, dropoutRatio) . value

    `logSumExp` is float32[batch, head, query], for the gradient alone.
    `sinks`, [head], gives each row one more score, whose value is zero. It
    counts in the softmax and in `logSumExp`.

    That general form is exact for every mask. The rest is for libraries:

    - `causal` hides the keys after a query's own position.
    - `window` hides the keys that lie at least its first extent before that
      position, or its second after it. An extent of 0 hides none. A query that
      is left without a key has an unspecified result.
    - `keyLengths`, i32[batch], each at least 1, hides the keys from there on.
    - `firstKeys`, i32[batch], hides the keys before those. Each is below its
      length and the number of queries. It needs `causal`, and a library takes
      it only once `pack-tokens` has made sequences of it. A query that is left
      without a key has an unspecified result, unless `zeroEmptyRows`.
    - `alibiSlopes` adds slopes[head] * (key - query) to the scores.
    - `dropoutStream` stands in for `keep`; the library draws the mask.
    - With `queryStarts` and `keyStarts`, i32[sequences + 1], the batch is 1,
      and sequence s lies at positions starts[s] up to starts[s + 1]. Results at
      other positions are zero. `maxLengths` bounds the queries and the keys of
      a sequence. The first axis of `logSumExp` and of the bias is then the
      sequence, and their positions count from its start.
    - `unpadded` is 0, unless every sequence is as long as `maxLengths` allows,
      no position is left over, and `keyLengths` hides nothing.
  }];
  let arguments = !con(kAttentionOperands, kAttentionAttributes);
  let results = (outs Graph_FloatArray:$result, Graph_FloatArray:$logSumExp);
  let assemblyFormat = !strconcat(kAttentionFormat, [{
    attr-dict `:` functional-type(operands, results)
  }]);
}

def Graph_AttentionGradOp
    : Graph_CompositeOp<"attention_grad", [AttrSizedOperandSegments]> {
  let summary = "The gradients of an attention with the same arguments";
  let arguments = !con(kAttentionOperands,
                       (ins Graph_FloatArray:$output,
                            Graph_FloatArray:$logSumExp,
                            Graph_FloatArray:$outputGrad),
                       kAttentionAttributes);
  let results = (outs Graph_FloatArray:$queryGrad, Graph_FloatArray:$keyGrad,
                      Graph_FloatArray:$valueGrad,
                      Optional<Graph_FloatArray>:$biasGrad);
  let assemblyFormat = !strconcat(kAttentionFormat, [{
    `gave` $output `,` $logSumExp `grad` $outputGrad attr-dict `:`
    functional-type(operands, results)
  }]);
  let hasVerifier = 0;
}

//===----------------------------------------------------------------------===//
// Convolution
//===----------------------------------------------------------------------===//

// The three ops are the derivatives of one sum by each of its factors,
//
//   output[n, m, o] * input[n, group(m) * C + c, i] * kernel[m, c, k],
//   where i = o * strides + k * dilations - pads,
//
// so each one's gradients are the other two. The input is zero out of range.
class Graph_ConvolutionOp<string mnemonic, string doc, dag operands>
    : Graph_CompositeOp<mnemonic> {
  let summary = doc;
  let arguments = !con(operands,
                       (ins DenseI64ArrayAttr:$strides,
                            DenseI64ArrayAttr:$dilations, Graph_Extents:$pads,
                            Graph_Int:$groups));
  let assemblyFormat = [{
    operands `strides` $strides `dilations` $dilations `pads` $pads `groups`
    $groups attr-dict `:` functional-type(operands, results)
  }];
}

def Graph_ConvOp : Graph_ConvolutionOp<"conv", "A convolution's output",
    (ins Graph_FloatArray:$input, Graph_FloatArray:$kernel)>;
def Graph_ConvTransposeOp : Graph_ConvolutionOp<"conv_transpose",
    "The gradient of a convolution's input",
    (ins Graph_FloatArray:$output, Graph_FloatArray:$kernel)>;
def Graph_ConvKernelOp : Graph_ConvolutionOp<"conv_kernel",
    "The gradient of a convolution's kernel",
    (ins Graph_FloatArray:$input, Graph_FloatArray:$output)>;

#endif // HEADWATER_DIALECT_GRAPH_COMPOSITES_TD
