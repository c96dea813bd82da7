include "mlir/Pass/PassBase.td"

def SelectLossPass : Pass<"select-loss", "mlir::ModuleOp"> {
  let summary = "Picks the output to differentiate, and may attach a loss to it";
  let description = [{
        (y, z) = f(x)  ->  loss = mean(criterion(y, target))

    Cross-entropy takes logits and a new input `labels`, of which -100 is
    ignored. The others take a new input `target`; `bce` takes logits too.
  }];
  let options = [
    Option<"of", "of", "std::string", "",
           "The output (default: loss, else the only one)">,
    Option<"loss", "loss", "std::string", "", "cross-entropy, mse, bce or l1">,
    Option<"classAxis", "class-axis", "int64_t", "-1",
           "The axis of the logits that cross-entropy takes for the classes">,
    Option<"lossOnly", "loss-only", "bool", "false", "Drop the other outputs">,
    ListOption<"keep", "keep", "std::string", "Outputs not to drop">,
    Option<"scalar", "scalar", "bool", "false",
           "Fail unless the loss is one number">,
  ];
}

def ShareCountsPass : Pass<"share-counts", "mlir::ModuleOp"> {
  let summary = "Makes the losses of a batch's parts add up to that of the batch";
  let description = [{
        loss = sum / count  ->  loss = sum / total,  count(): total += count

    A loss is a sum of terms, each a numerator over a count, such as that of the
    labels. The new function `count` adds a micro-batch's counts to new state,
    and is to run on every micro-batch before `main` runs on any. A plain sum
    over the batch stays as it is, but for a count that divides its elements.
    Any other term, such as a penalty on the weights, is weighted by the
    micro-batch's share of the rows.

    With `ranks`, the totals are those of all ranks, and the new input
    `headwater.share` scales a batch's loss and counts. Without `batches`, `main`
    returns its own count in the place of each total, for `--reduce-gradients` to
    add up.
  }];
  let dependentDialects = ["::headwater::plan::PlanDialect"];
  let options = [
    Option<"batches", "batches", "bool", "true", "Share between micro-batches">,
    Option<"ranks", "ranks", "bool", "false", "Share between ranks">,
    Option<"weigh", "weigh", "bool", "true",
           "If false, the losses are added up as they are">,
  ];
}

def WeighLossPass : Pass<"weigh-loss", "mlir::ModuleOp"> {
  let summary = "Returns the loss with its weight in a mean over batches";
  let description = [{
        loss = sum / count  ->  (loss, loss_weight = count)

    A loss whose terms have different counts is weighted by the batch's rows, and
    a plain sum by 1. For an exact total, the terms of each count are returned
    too, as Entries.h says. If some divisor is no bare count, a new function,
    `total`, makes the loss of their sums.
  }];
}

def AddAdaptersPass : Pass<"add-adapters", "mlir::ModuleOp"> {
  let summary = "Trains low-rank changes to matrices, and freezes the rest";
  let description = [{
        x . w  ->  x . w + (x . down) . up * alpha / rank

    `down` starts uniform in +-1 / sqrt(inputs), and `up` at zero, as in PEFT.
    Entries.h says how they are named.
  }];
  let options = [
    Option<"rank", "rank", "int64_t", "8", "The rank of each change">,
    Option<"alpha", "alpha", "double", "0", "The scale; 0 for the rank">,
    ListOption<"targets", "targets", "std::string",
               "Names or globs of weights (default: all that only multiply)">,
    Option<"seed", "seed", "uint64_t", "0", "For the first values">,
  ];
}
