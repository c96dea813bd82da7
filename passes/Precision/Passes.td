include "mlir/Pass/PassBase.td"

def MixPrecisionPass : Pass<"mix-precision", "mlir::ModuleOp"> {
  let summary = "Runs products, convolutions and attention in half precision";
  let description = [{
        matmul(x, w) + b  ->  widen(matmul(narrow(x), narrow(w)) + narrow(b))
        move(widen(h))    ->  widen(move(h))
        narrow(move(x))   ->  move(narrow(x))

    Norms, softmax, losses, sums, and a residual stream that began in float32
    stay in float32. So does a product that depends on no weight, or that sums
    a single term.
  }];
  let options = [
    Option<"type", "type", "std::string", "\"bf16\"", "bf16 or f16">,
    ListOption<"except", "except", "std::string",
               "The nodes that stay in float32: names, else globs">
  ];
}

def MergeProductsPass : Pass<"merge-products", "mlir::ModuleOp"> {
  let summary = "Makes one product of those that share an input";
  let description = [{
        matmul(x, cast(u)) + a, matmul(x, cast(v)) + b
          ->  slices of matmul(x, concat(cast(u), cast(v))) + concat(a, b)

    Only cast weights are merged, since their working copy can be kept joined.
  }];
}

def PadProductsPass : Pass<"pad-products", "mlir::ModuleOp"> {
  let summary = "Aligns the sizes of half-precision products with weights";
  let description = [{
        matmul(x, w)                   ->  slice(matmul(pad(x), pad(w)))
        cross_entropy(slice(logits))   ->  cross_entropy(column < classes
                                                         ? logits : -inf)
  }];
}
