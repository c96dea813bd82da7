include "mlir/Pass/PassBase.td"

def ChannelsLastPass : Pass<"channels-last", "mlir::ModuleOp"> {
  let summary = "Stores what convolutions give with its channels last";
  let description = [{
        conv(x)              ->  first(last(conv(x)))
        f(first(x), y)       ->  first(f(x, last(y)))
        reshape(first(x))    ->  first(reshape(x))

    `last` and `first` are transposes. So the ones that libraries need cancel,
    in the backward pass too. Each op's axis rule says where the channels are.
  }];
}

def MultiplyPatchesPass : Pass<"multiply-patches", "mlir::ModuleOp"> {
  let summary = "Makes a product of a convolution whose windows do not overlap";
  let description = [{
        conv(x, w)  ->  matmul(reshape(transpose(slice(x))), reshape(w))

    That is a patch embedding, or a kernel of one element with any stride.
  }];
}

def UnrollTapsPass : Pass<"unroll-taps", "mlir::ModuleOp"> {
  let summary = "Makes a depthwise convolution of up to 7 taps pointwise work";
  let description = [{
        conv(x, w)  ->  slice(pad(x), 0) * w[0] + slice(pad(x), 1) * w[1] + ...
  }];
}

def PadConvolutionsPass : Pass<"pad-convolutions", "mlir::ModuleOp"> {
  let summary = "Gives half-precision convolutions enough channels, aligned";
  let description = [{
        conv(x, w, stride 2)  ->  conv(stack(x), stack(w), stride 1)
        conv(x, w)            ->  slice(conv(pad(x), pad(w)))

    `stack` moves each block of 2 x 2 positions into the channels, if there are
    fewer than 8. `pad` adds channels of zeros, up to a multiple of 8.
  }];
}

def FoldNormsPass : Pass<"fold-norms", "mlir::ModuleOp"> {
  let summary = "Makes a norm over positions two sums and one multiply-add";
  let description = [{
        normalize(x) * scale + shift  ->  x * a + b
        sum((x - mean(x))^2)          ->  sum(x^2) - sum(x) * mean(x)

    `a` and `b` have an element for each channel, and follow from sum(x) and
    sum(x^2). The gradient then needs two sums as well. `x` must be of half
    precision, so that its own rounding outweighs what the subtraction loses.
  }];
}
