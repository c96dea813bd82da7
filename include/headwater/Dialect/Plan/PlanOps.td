// The Plan dialect: the launches and library calls that make up a step.

#ifndef HEADWATER_DIALECT_PLAN_PLANOPS_TD
#define HEADWATER_DIALECT_PLAN_PLANOPS_TD

include "headwater/Dialect/Graph/GraphBase.td"

def Plan_Dialect : Dialect {
  let name = "plan";
  let cppNamespace = "::headwater::plan";
  let summary = "Launches, library calls, and the memory between them";
  let description = [{
    After `--fuse`, a function holds these ops, `graph.attention` and its
    gradient, `graph.constant`, `graph.reshape`, and the ops that the host
    decides. Every value is then dense in memory, except that of a `plan.view`;
    a reshape costs nothing.

    `--schedule` gives adjacent fusions that run as one launch the same
    `plan.group`. `--plan-memory` lists in `plan.into` where an op's results go.
  }];
  let dependentDialects = ["::headwater::graph::GraphDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

def Plan_BufferAttr : AttrDef<Plan_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "memory in the arena";
  let description = [{
    `#plan.buffer<3, <f32[batch, 8]>, live 2 to 5>` is in use from the function's
    step 2 to its step 5. Results that overwrite each other name the same buffer.
  }];
  let parameters = (ins "unsigned":$number,
                        "::headwater::graph::ArrayType":$arrayType,
                        "unsigned":$firstStep, "unsigned":$lastStep);
  let assemblyFormat = [{
    `<` $number `,` $arrayType `,` `live` $firstStep `to` $lastStep `>`
  }];
}

def Plan_StateAttr : AttrDef<Plan_Dialect, "State"> {
  let mnemonic = "state";
  let summary = "the memory of a weight, a moment or a working copy";
  let parameters = (ins "::mlir::StringAttr":$stateName);
  let assemblyFormat = "`<` $stateName `>`";
}

class Plan_Op<string mnemonic, list<Trait> traits = []>
    : Op<Plan_Dialect, mnemonic, traits>;

def Plan_ViewOp : Plan_Op<"view", [Pure]> {
  let summary = "Strided access to a dense array, for a library call alone";
  let description = [{
    result[i] is the element of the source at the row-major position
    offset + i . strides.
  }];
  let arguments = (ins Graph_Array:$source, Graph_Extent:$offset,
                       Graph_Extents:$strides);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = [{
    $source `at` $offset `strides` $strides attr-dict `:` type($source) `->`
    type($result)
  }];
  let hasVerifier = 1;
}

def Plan_JoinOp : Plan_Op<"join", [Pure]> {
  let summary = "An array whose parts library calls or kernels have written in place";
  let description = [{
    Element i of part p is that of the result at the row-major position
    offsets[p] + i . strides[p]. The parts cover the result, and have no other
    use. They share its buffer, so the op does nothing at run time.
  }];
  let arguments = (ins Variadic<Graph_Array>:$parts, Graph_Extents:$offsets,
                       ArrayAttr:$strides);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = [{
    $parts `at` $offsets `strides` $strides attr-dict `:` type($parts) `->`
    type($result)
  }];
  let hasVerifier = 1;
}

def Plan_MatmulOp : Plan_Op<"matmul", [Pure, AttrSizedOperandSegments]> {
  let summary = "A library's matrix product";
  let description = [{
        result[b, m, n] = scale * lhs[b, m, k] . rhs[b, k, n]
                          + bias[n] + addend[b, m, n]

    The two factors may be views. The result has their type or f32, and may take
    the place of the addend. A second result is the gelu of the first.

    With `slope_at`, the result is instead multiplied by the gelu's slope at
    those elements. A second result is then f32[parts, n], and has the sums of
    each `kSummedRows` rows of the first.

    The gelu has the form with tanh, unless it is exact.
  }];
  let arguments = (ins Graph_FloatArray:$lhs, Graph_FloatArray:$rhs,
                       Optional<Graph_FloatArray>:$bias,
                       Optional<Graph_FloatArray>:$addend,
                       Optional<Graph_FloatArray>:$slopeAt,
                       DefaultValuedAttr<Graph_Double, "1.0">:$scale,
                       UnitAttr:$allowTf32, UnitAttr:$exactGelu);
  let results = (outs Graph_FloatArray:$result,
                      Optional<Graph_FloatArray>:$byproduct);
  let assemblyFormat = [{
    $lhs `,` $rhs (`bias` $bias^)? (`addend` $addend^)? (`slope_at` $slopeAt^)?
    attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    ::mlir::Value getGelu() { return getSlopeAt() ? nullptr : getByproduct(); }
    ::mlir::Value getColumnSums() {
      return getSlopeAt() ? getByproduct() : nullptr;
    }
  }];
  let hasVerifier = 1;
}

def Plan_ConvolutionOp : Plan_Op<"convolution", [Pure]> {
  let summary = "A library's convolution";
  let description = [{
    The `part` "output" is a `graph.conv` of the operands, "input" is a
    `graph.conv_transpose`, and "kernel" a `graph.conv_kernel`. The operands may
    be views. Their second axis, the channels, has moved to the end, and so has
    the result's unless it is `channelsFirst`.
  }];
  let arguments = (ins Graph_FloatArray:$lhs, Graph_FloatArray:$rhs,
                       StrAttr:$part, DenseI64ArrayAttr:$strides,
                       DenseI64ArrayAttr:$dilations, Graph_Extents:$pads,
                       Graph_Int:$groups, UnitAttr:$channelsFirst,
                       UnitAttr:$allowTf32);
  let results = (outs Graph_FloatArray:$result);
  let assemblyFormat = [{
    $part $lhs `,` $rhs `strides` $strides `dilations` $dilations `pads` $pads
    `groups` $groups attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    /// The input, the kernel and the output.
    std::array<::mlir::Value, 3> getArrays();
  }];
  let hasVerifier = 1;
}

include "headwater/Dialect/Plan/Collectives.td"
include "headwater/Dialect/Plan/Fusion.td"

#endif // HEADWATER_DIALECT_PLAN_PLANOPS_TD
