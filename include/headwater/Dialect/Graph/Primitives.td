// The ops that everything else reduces to.

#ifndef HEADWATER_DIALECT_GRAPH_PRIMITIVES_TD
#define HEADWATER_DIALECT_GRAPH_PRIMITIVES_TD

include "headwater/Dialect/Graph/GraphBase.td"

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

def Graph_ConstantOp : Graph_PureOp<"constant", [ConstantLike]> {
  let summary = "Inline elements";
  let description = [{
    `graph.constant dense<[1.0, 2.0]> : tensor<2xf32>`. One value that fills a
    tensor is a scalar constant and a broadcast.
  }];
  let arguments = (ins Graph_Elements:$value);
  let builders = [OpBuilder<(ins "::mlir::DenseElementsAttr":$value)>];
  let hasCustomAssemblyFormat = 1;
  let hasFolder = 1;
}

def Graph_ExtentOp : Graph_PureOp<"extent"> {
  let summary = "The values of extents, as i64 elements of a static shape";
  let arguments = (ins Graph_Extents:$values);
  let assemblyFormat = "$values attr-dict `:` type($result)";
}

def Graph_IotaOp : Graph_PureOp<"iota"> {
  let summary = "The i64 vector 0, 1, 2, ...";
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Graph_RandomMaskOp : Graph_PureOp<"random_mask"> {
  let summary = "Booleans that are false with probability `ratio`";
  let description = [{
    A function of the seed, the count of calls, `stream` and the element's
    row-major position, so a copy of the op gives the same mask. Unrelated ops
    have different streams.
  }];
  let arguments = (ins Graph_Double:$ratio, Graph_Int:$stream);
  let results = (outs Graph_BoolArray:$result);
  let assemblyFormat = "$ratio `stream` $stream attr-dict `:` type($result)";
}

def Graph_RandomUniformOp : Graph_PureOp<"random_uniform"> {
  let summary = "Floats in [0, 1), drawn as those of `graph.random_mask` are";
  let arguments = (ins Graph_Int:$stream);
  let results = (outs Graph_FloatArray:$result);
  let assemblyFormat = "`stream` $stream attr-dict `:` type($result)";
  let hasVerifier = 0;
}

//===----------------------------------------------------------------------===//
// Pointwise
//===----------------------------------------------------------------------===//

class Graph_UnaryOp<string mnemonic, string doc, Type type = Graph_FloatArray>
    : Graph_Op<mnemonic, [Pure, Graph_Pointwise, SameOperandsAndResultType]> {
  let summary = doc;
  let arguments = (ins type:$input);
  let results = (outs type:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Graph_NegOp : Graph_UnaryOp<"neg", "-x", Graph_Array>;
def Graph_AbsOp : Graph_UnaryOp<"abs", "|x|", Graph_Array>;
def Graph_SignOp : Graph_UnaryOp<"sign", "-1, 0 or 1", Graph_Array>;
def Graph_ReluOp : Graph_UnaryOp<"relu", "max(x, 0), flat at 0", Graph_Array>;
def Graph_NotOp : Graph_UnaryOp<"not", "Each bit inverted", Graph_IntArray>;
def Graph_ExpOp : Graph_UnaryOp<"exp", "e to the x">;
def Graph_LogOp : Graph_UnaryOp<"log", "The natural logarithm">;
def Graph_SqrtOp : Graph_UnaryOp<"sqrt", "The square root">;
def Graph_TanhOp : Graph_UnaryOp<"tanh", "The hyperbolic tangent">;
def Graph_SigmoidOp : Graph_UnaryOp<"sigmoid", "1 / (1 + exp(-x))">;
def Graph_ErfOp : Graph_UnaryOp<"erf", "The error function">;
def Graph_SinOp : Graph_UnaryOp<"sin", "The sine">;
def Graph_CosOp : Graph_UnaryOp<"cos", "The cosine">;
def Graph_AtanOp : Graph_UnaryOp<"atan", "The arc tangent">;
def Graph_FloorOp : Graph_UnaryOp<"floor", "Rounds down">;
def Graph_CeilOp : Graph_UnaryOp<"ceil", "Rounds up">;
def Graph_RoundOp : Graph_UnaryOp<"round", "Rounds, with ties to even">;

class Graph_BinaryOp<string mnemonic, string doc, Type type = Graph_Array,
                     list<Trait> traits = []>
    : Graph_Op<mnemonic,
               traits # [Pure, Graph_Pointwise, SameOperandsAndResultType]> {
  let summary = doc;
  let arguments = (ins type:$lhs, type:$rhs);
  let results = (outs type:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

def Graph_AddOp : Graph_BinaryOp<"add", "x + y", Graph_Array, [Commutative]>;
def Graph_SubOp : Graph_BinaryOp<"sub", "x - y">;
def Graph_MulOp : Graph_BinaryOp<"mul", "x * y", Graph_Array, [Commutative]>;
def Graph_DivOp
    : Graph_BinaryOp<"div", "x / y; for integers toward zero, and x / 0 is 0">;
def Graph_RemOp
    : Graph_BinaryOp<"rem", "With the sign of x; for integers, x % 0 is 0">;
def Graph_PowOp : Graph_BinaryOp<"pow", "x to the y", Graph_FloatArray>;
def Graph_MaxOp
    : Graph_BinaryOp<"max", "The larger, or NaN", Graph_Array, [Commutative]>;
def Graph_MinOp
    : Graph_BinaryOp<"min", "The smaller, or NaN", Graph_Array, [Commutative]>;
def Graph_AndOp : Graph_BinaryOp<"and", "x & y", Graph_IntArray, [Commutative]>;
def Graph_OrOp : Graph_BinaryOp<"or", "x | y", Graph_IntArray, [Commutative]>;
def Graph_XorOp : Graph_BinaryOp<"xor", "x ^ y", Graph_IntArray, [Commutative]>;
def Graph_ShiftLeftOp : Graph_BinaryOp<"shift_left", "x << y", Graph_IntArray>;
def Graph_ShiftRightOp
    : Graph_BinaryOp<"shift_right", "x >> y", Graph_IntArray>;

class Graph_CompareOp<string mnemonic, string doc>
    : Graph_Op<mnemonic, [Pure, Graph_Pointwise, SameTypeOperands,
                          Graph_BoolsLike<"lhs", "result">]> {
  let summary = doc;
  let arguments = (ins Graph_Array:$lhs, Graph_Array:$rhs);
  let results = (outs Graph_BoolArray:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($lhs)";
}

def Graph_EqualOp : Graph_CompareOp<"equal", "x == y">;
def Graph_LessOp : Graph_CompareOp<"less", "x < y">;
def Graph_LessOrEqualOp : Graph_CompareOp<"less_or_equal", "x <= y">;

def Graph_IsNaNOp : Graph_Op<"is_nan", [Pure, Graph_Pointwise,
                                        Graph_BoolsLike<"input", "result">]> {
  let summary = "x != x";
  let arguments = (ins Graph_FloatArray:$input);
  let results = (outs Graph_BoolArray:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Graph_WhereOp : Graph_Op<"where", [
    Pure, Graph_Pointwise, AllTypesMatch<["onTrue", "onFalse", "result"]>,
    Graph_BoolsLike<"result", "condition">]> {
  let summary = "condition ? onTrue : onFalse";
  let arguments = (ins Graph_BoolArray:$condition, Graph_Array:$onTrue,
                       Graph_Array:$onFalse);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = [{
    $condition `,` $onTrue `,` $onFalse attr-dict `:` type($result)
  }];
}

def Graph_CastOp : Graph_Op<"cast", [Pure, Graph_Pointwise]> {
  let summary = "Converts as C does; to i1, any value but zero is true";
  let arguments = (ins Graph_Array:$input);
  let results = (outs Graph_Array:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

//===----------------------------------------------------------------------===//
// Movement
//===----------------------------------------------------------------------===//

class Graph_OneInput<string start> {
  string format = start # " attr-dict `:` type($input) `->` type($result)";
}

def Graph_BroadcastOp : Graph_PureOp<"broadcast"> {
  let summary = "Repeats along new axes";
  let description = [{
    The input's axis i becomes the result's axis `axes[i]`, with the same
    extent. `axes` increases. An axis of extent 1 is not stretched: it is
    reshaped away first.
  }];
  let arguments = (ins Graph_Array:$input, DenseI64ArrayAttr:$axes);
  let assemblyFormat = Graph_OneInput<"$input $axes">.format;
}

def Graph_ReshapeOp : Graph_PureOp<"reshape"> {
  let summary = "The same elements in the same order, in another shape";
  let description = [{
    Where the counts of elements are different expressions, a `graph.require`
    has made sure that they are equal.
  }];
  let arguments = (ins Graph_Array:$input);
  let assemblyFormat = Graph_OneInput<"$input">.format;
}

def Graph_TransposeOp : Graph_PureOp<"transpose"> {
  let summary = "The result's axis i is the input's axis `permutation[i]`";
  let arguments = (ins Graph_Array:$input, DenseI64ArrayAttr:$permutation);
  let assemblyFormat = Graph_OneInput<"$input $permutation">.format;
}

def Graph_SliceOp : Graph_PureOp<"slice"> {
  let summary = "result[i] = input[starts + i * steps], which is in range";
  let arguments = (ins Graph_Array:$input, Graph_Extents:$starts,
                       DenseI64ArrayAttr:$steps);
  let assemblyFormat = Graph_OneInput<"$input `at` $starts `step` $steps">.format;
  let extraClassDeclaration = [{
    /// Whether the op leaves this axis as it is.
    bool keepsAxis(int64_t axis);
  }];
}

def Graph_PadOp : Graph_PureOp<"pad"> {
  let summary = "The transpose of a slice";
  let description = [{
    result[starts + i * steps] = input[i], which is in range. The other elements
    are the scalar `fill`.
  }];
  let arguments = (ins Graph_Array:$input, Graph_Array:$fill,
                       Graph_Extents:$starts, DenseI64ArrayAttr:$steps);
  let assemblyFormat = [{
    $input `,` $fill `at` $starts `step` $steps attr-dict `:` type($input) `,`
    type($fill) `->` type($result)
  }];
  let extraClassDeclaration = [{
    /// Whether the op leaves this axis as it is.
    bool keepsAxis(int64_t axis);
  }];
}

def Graph_ConcatOp : Graph_PureOp<"concat"> {
  let summary = "Joins arrays along an axis";
  let arguments = (ins Variadic<Graph_Array>:$inputs, Graph_Int:$axis);
  let assemblyFormat = [{
    $inputs `axis` $axis attr-dict `:` type($inputs) `->` type($result)
  }];
}

def Graph_GatherOp : Graph_PureOp<"gather"> {
  let summary = "Reads at computed indices";
  let description = [{
    The input's axis i runs along the result's axis `inputAxes[i]`, or, where
    that is -1, is chosen by the next of `indices`. The indices are i64 and have
    one shape, whose axis j runs along the result's axis `indexAxes[j]`. Both
    lists increase, apart from the -1s, and together they cover the result. In a
    kernel's body, an index may also be i16.

    | ONNX                      | inputAxes  | indexAxes |
    | ------------------------- | ---------- | --------- |
    | Gather, axis 1, 2-D index | [0, -1, 3] | [1, 2]    |
    | GatherElements, axis 1    | [0, -1, 2] | [0, 1, 2] |
    | GatherND, two coordinates | [-1, -1, 1]| [0]       |
  }];
  let arguments = (ins Graph_Array:$input, Variadic<Graph_IntArray>:$indices,
                       DenseI64ArrayAttr:$inputAxes,
                       DenseI64ArrayAttr:$indexAxes, Graph_Bounds:$bounds);
  let assemblyFormat = [{
    $bounds $input $inputAxes `at` $indices $indexAxes attr-dict `:`
    type($input) `,` type($indices) `->` type($result)
  }];
}

def Graph_ScatterOp
    : Graph_PureOp<"scatter", [AllTypesMatch<["input", "result"]>]> {
  let summary = "The transpose of a gather";
  let description = [{
    Combines each update into the element of the input that a gather with the
    same indices and axes would read for it. With `assign`, indices are distinct.
  }];
  let arguments = (ins Graph_Array:$input, Graph_Array:$updates,
                       Variadic<Graph_IntArray>:$indices,
                       DenseI64ArrayAttr:$inputAxes,
                       DenseI64ArrayAttr:$indexAxes, Graph_Combiner:$combiner,
                       Graph_Bounds:$bounds);
  let assemblyFormat = [{
    $bounds $input $inputAxes `at` $indices $indexAxes $combiner $updates
    attr-dict `:` type($input) `,` type($updates) `,` type($indices)
  }];
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

def Graph_ReduceOp : Graph_PureOp<"reduce"> {
  let summary = "Combines along `axes`, which increase, and drops them";
  let description = [{
    Half-precision floats are combined in float32. On i1, `max` is "any" and
    `min` is "all".
  }];
  let arguments = (ins Graph_Array:$input, Graph_Reduction:$kind,
                       DenseI64ArrayAttr:$axes);
  let assemblyFormat = Graph_OneInput<"$kind $input $axes">.format;
}

def Graph_CumSumOp : Graph_PureOp<"cum_sum", [SameOperandsAndResultType]> {
  let summary = "Inclusive running sums, from the end if `reverse`";
  let arguments = (ins Graph_Array:$input, Graph_Int:$axis, UnitAttr:$reverse);
  let assemblyFormat = "$input `axis` $axis attr-dict `:` type($result)";
}

def Graph_ArgSortOp : Graph_PureOp<"arg_sort"> {
  let summary = "The i64 positions that sort stably along an axis";
  let arguments = (ins Graph_Array:$input, Graph_Int:$axis,
                       UnitAttr:$descending);
  let assemblyFormat = Graph_OneInput<"$input `axis` $axis">.format;
}

def Graph_MatMulOp : Graph_PureOp<"matmul"> {
  let summary = "A product of two arrays, as an einsum";
  let description = [{
    `lhsAxes` and `rhsAxes` label the operands' axes. A label below the result's
    rank is that axis of the result. The labels after those are summed over, and
    each stands in both operands. They print as letters:

        graph.matmul "abd,dc->abc" %x, %w
  }];
  let arguments = (ins Graph_Array:$lhs, Graph_Array:$rhs,
                       DenseI64ArrayAttr:$lhsAxes, DenseI64ArrayAttr:$rhsAxes);
  let assemblyFormat = [{
    custom<Einsum>($lhsAxes, $rhsAxes) $lhs `,` $rhs attr-dict `:` type($lhs)
    `,` type($rhs) `->` type($result)
  }];
  let extraClassDeclaration = [{
    /// The extent of each label.
    Shape getLabelExtents();
  }];
}

#endif // HEADWATER_DIALECT_GRAPH_PRIMITIVES_TD
