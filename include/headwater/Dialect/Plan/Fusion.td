// The op that becomes a generated kernel. PlanOps.td includes this file.

def Plan_FusionOp : Plan_Op<"fusion", [Pure, IsolatedFromAbove, SingleBlock]> {
  let summary = "Graph ops that run as one generated kernel";
  let description = [{
    The body's arguments are the inputs, and it ends in `graph.yield`. A result
    i with `ties[i] >= 0` is computed in the memory of that input, which is then
    the result of a kernel or library call and has no other use.

    The schedule is "loop", "row", "column", "scatter", "bins", "scan" or "sort";
    see docs/kernels.md. A loop's results have one count of elements. A row or
    column kernel has a `space` of [rows, length of each].
  }];
  let arguments = (ins Variadic<Graph_Array>:$inputs, StrAttr:$schedule,
                       OptionalAttr<DenseI64ArrayAttr>:$ties,
                       OptionalAttr<Graph_Extents>:$space);
  let results = (outs Variadic<Graph_Array>:$outputs);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let builders = [OpBuilder<
    (ins "::mlir::TypeRange":$types, "::mlir::ValueRange":$inputs,
         "::llvm::StringRef":$schedule,
         CArg<"::mlir::DenseI64ArrayAttr", "{}">:$ties),
    [{ build($_builder, $_state, types, inputs, schedule, ties, {}); }]>];
  let assemblyFormat = [{
    $schedule (`over` $space^)? `(` $inputs `)` attr-dict `:`
    functional-type($inputs, $outputs) $bodyRegion
  }];
}

def Plan_PartialReduceOp : Plan_Op<"partial_reduce", [Pure]> {
  let summary = "The first stage of a reduction over all but trailing axes";
  let description = [{
    Reducing the result over `axis` gives the reduction of the input. The axes
    before that are the input's first, and are kept. The kernel chooses which rows
    go into which part. The op is always a result of the fusion that holds it.
  }];
  let arguments = (ins Graph_Array:$input, Graph_Reduction:$kind,
                       DefaultValuedAttr<Graph_Int, "0">:$axis);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = [{
    $kind $input attr-dict `:` type($input) `->` type($result)
  }];
}

def Plan_PlaceOp : Plan_Op<"place", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "A part of a join, as a kernel writes it";
  let description = [{
    The input, whose element i is stored at the position offset + i . strides of
    the join. The op is always a result of the fusion that holds it.
  }];
  let arguments = (ins Graph_Array:$input, Graph_Extent:$offset,
                       Graph_Extents:$strides);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = [{
    $input `at` $offset `strides` $strides attr-dict `:` type($result)
  }];
}
