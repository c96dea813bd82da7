include "mlir/Pass/PassBase.td"

def DecomposePass : Pass<"decompose", "mlir::ModuleOp"> {
  let summary = "Puts each composite's meaning in its place";
  let description = [{
        softmax(x)  ->  exp(x - max(x)) / sum(exp(x - max(x)))

    | `ops`               | Decomposes                                         |
    | ------------------- | -------------------------------------------------- |
    | `all`               | Every composite, down to primitives                |
    | `attention`         | Attention, to products, softmax and dropout        |
    | `general-attention` | Likewise, but only what cuDNN cannot take as it is |
    | `all-but-attention` | Every other composite, down to primitives          |
  }];
  let options = [
    Option<"ops", "ops", "std::string", "\"all\"",
           "all, attention, general-attention or all-but-attention">,
    Option<"maxHeadSize", "max-head-size", "int64_t", "256",
           "The largest head that cuDNN takes: 256 on Hopper, else 128">,
    Option<"onlyHalf", "only-half", "bool", "false",
           "Float32 will not be narrowed, so cuDNN cannot take it">,
    Option<"tiled", "tiled", "bool", "false",
           "The runtime's tiled kernels may take what cuDNN cannot">,
    ListOption<"nodes", "nodes", "std::string",
               "If any are named, only what comes from these nodes">
  ];
}

def RecognizeNormsPass : Pass<"recognize-norms", "mlir::ModuleOp"> {
  let summary = "Finds layer and RMS norms that are spelled out";
  let description = [{
        x / sqrt(mean(x * x) + epsilon)  ->  normalize(x)

    With `center` if x is y - mean(y). The root may be a power or a reciprocal,
    the variance may be mean(y * y) - mean(y) * mean(y), the scale may come
    first or multiply y and its mean apart, and the statistics may have another
    type.
  }];
}

def RecognizeGeluPass : Pass<"recognize-gelu", "mlir::ModuleOp"> {
  let summary = "Finds gelu that is spelled out with erf, tanh or sigmoid";
  let description = [{
        f(x)  ->  gelu(x)

    f is any smooth pointwise expression that has gelu's values, up to the
    rounding of its constants.
  }];
}

def RecognizeCrossEntropyPass
    : Pass<"recognize-cross-entropy", "mlir::ModuleOp"> {
  let summary = "Finds softmax and cross-entropy that are spelled out";
  let description = [{
        exp(x - max(x)) / sum(exp(x - max(x)))  ->  softmax(x)
        log(softmax(x)), x - log_sum_exp(x)     ->  log_softmax(x)
        log_softmax(x)[label]                   ->  -cross_entropy(x, label)
        ignored ? 0 : cross_entropy(x, ignored ? 0 : label)
                                ->  cross_entropy(x, label, ignoreIndex)
  }];
}

def RecognizeAttentionPass : Pass<"recognize-attention", "mlir::ModuleOp"> {
  let summary = "Finds attention around a softmax between two products";
  let description = [{
        dropout(softmax(mask ? scale * q . k + bias : low)) . v  ->  attention

    Batch, heads and positions may be arranged in any way, and key heads may be
    repeated. The result is the general form, which is exact for every mask.
  }];
  let options = [
    Option<"inFloat16", "in-float16", "bool", "false",
           "Float32 will be narrowed to float16">
  ];
}

def SpecializeMasksPass : Pass<"specialize-masks", "mlir::ModuleOp"> {
  let summary = "Puts attention into a library's form, under guards";
  let description = [{
        attention(q, k, v, bias, mask, keep)
          ->  assume(bias and mask are as below, for this batch)
              attention(q, k, v, rest of the bias,
                        causal, window, keyLengths, alibiSlopes, dropoutStream)

    Rows of several documents become packed sequences, one for each document.

    The hypothesis comes from evaluating the masks on made-up inputs, so their
    spelling does not matter. A remark says why an attention stays general.
  }];
  let options = [
    Option<"asBias", "as-bias", "bool", "false",
           "Make no hypothesis: every mask stays in the bias">,
    Option<"leftPadding", "left-padding", "bool", "false",
           "Let causal masks be padded on both sides, for pack-tokens to take. "
           "Other masks of the batch stay in the bias">,
    Option<"onlyHalf", "only-half", "bool", "false",
           "Float32 will not be narrowed, so leave it alone">
  ];
}
