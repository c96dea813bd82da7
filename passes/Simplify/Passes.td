include "mlir/Pass/PassBase.td"

def InlineNodesPass : Pass<"inline-nodes", "mlir::ModuleOp"> {
  let summary = "Puts each graph.node's body in its place";
  let description = [{
        node(x) { f }  ->  f(x)
  }];
}

def SimplifyPass : Pass<"simplify", "mlir::ModuleOp"> {
  let summary = "Folds constants, removes idle work, and reaches canonical form";
  let description = [{
    Dead, duplicate and idle ops go, and small constants are folded. The rest
    takes the one form that later passes match, in which work is done on the
    smallest arrays that allow it:

        f(broadcast(x), broadcast(y))  ->  broadcast(f(x, y))
        matmul(transpose(x), w)        ->  matmul(x, w), with other labels
        matmul(flatten(x), w)          ->  flatten(matmul(x, w))
        slice(slice(x))                ->  slice(x), and so for the others

    An axis of extent 1 is added by a broadcast, and removed by a reshape. Floats
    are never reassociated, but the sign of a zero may change, and a choice that
    is spelled as a sum of masked terms no longer turns infinities into NaN.
  }];
}
