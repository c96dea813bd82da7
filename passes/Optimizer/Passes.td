include "mlir/Pass/PassBase.td"

def AddOptimizerPass : Pass<"add-optimizer", "mlir::ModuleOp"> {
  let summary = "Clips the gradients, and updates each weight that has one";
  let description = [{
        w_grad  ->  w_new = w - lr * step(min(1, clip / |all grads|) * w_grad)

    The arithmetic is PyTorch's, and for `adamw-hf` that of the transformers
    library. Moments are new state. If the loss or the norm is not finite, all
    state keeps its value.

    Without `lr`, the function becomes the runtime's step: the rate is an input,
    and the only results beside the updates are `loss` and `grad_norm`. With
    `groups`, each group's settings are an input instead, as Entries.h says.

    Where `--reduce-gradients` has left a shard of a gradient, the moments are
    shards too. The rank updates that part of the weight, and gathers the rest.
  }];
  let dependentDialects = ["::headwater::plan::PlanDialect"];
  let options = [
    Option<"optimizer", "optimizer", "std::string", "\"adamw\"",
           "adamw, adamw-hf, adam, sgd, sgd-momentum or sgd-nesterov">,
    Option<"lr", "lr", "double", "-1", "A constant learning rate">,
    Option<"weightDecay", "weight-decay", "double", "0", "The weight decay">,
    Option<"decayVectors", "decay-vectors", "bool", "true",
           "Whether weights with fewer than two axes decay: biases and norms">,
    Option<"clipNorm", "clip-norm", "double", "1",
           "The largest norm of all gradients together, or 0 for no limit">,
    Option<"of", "of", "std::string", "", "The output that is the loss">,
    ListOption<"groups", "groups", "std::string",
               "NUMBER=NAME puts a weight, or a glob's, in a group (default: 0)">,
  ];
}

def CompactGradientsPass : Pass<"compact-gradients", "mlir::ModuleOp"> {
  let summary = "Keeps only the rows of an embedding's gradient that are not 0";
  let description = [{
        scatter_add(zeros[words, n], ids, u)
          ->  gather(scatter_add(zeros[count(ids), n], places[ids], u), places)

    The update reads the gather, and the norm just the rows. That spares
    clearing a whole table and reading it twice. A gradient that is summed over
    ranks or batches, or with that of a tied projection, stays as it is.
  }];
}

def KeepWorkingCopiesPass : Pass<"keep-working-copies", "mlir::ModuleOp"> {
  let summary = "Keeps the half-precision form of weights between steps";
  let description = [{
        y = x . pad(cast(w)),  w_new = ...
          ->  y = x . copy,  w_new = ...,  copy_new = pad(cast(w_new))

    The update has the new weight at hand, so it writes the copy for less than
    the next step could cast it. A new function, `refresh`, computes the copies
    from weights that were set from outside.
  }];
}

def AccumulateGradientsPass : Pass<"accumulate-gradients", "mlir::ModuleOp"> {
  let summary = "Splits the step into micro-batches and an update";
  let description = [{
        main() -> w_grad  ->  main(): sum += w_grad,  update() -> sum, sum = 0

    The loss is summed likewise. `--add-optimizer` then works on `update`, which
    also clears the totals of `--share-counts`. Running statistics move with each
    micro-batch whose loss is finite.
  }];
}
