// ONNX Runtime's gradients of recurrent layers.

#include "Trips.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// The inputs are the six of a GRU, two that its steps have kept, and the
/// gradients of its outputs.
static Results importGruGradient(Node &n) {
  GraphBuilder &b = n.b;
  Array x = n.input(0, 3), recurrence = n.input(2, 3);
  ShapeRef shape = shapeOf(recurrence);
  auto orZeros = [&](int64_t index, ShapeRef absent) {
    return n.has(index) ? n.floats(index)
                        : b.splat(0, typeOf(x).withShape(absent));
  };
  Results sources = {x, n.floats(1), recurrence,
                     orZeros(3, {shape[0], 2 * shape[1]}),
                     orZeros(5, {shape[0], shapeOf(x)[1], shape[2]})};
  return n.differentiate(sources, n.values(8), [&](ArrayRef<Value> copies) {
    Results inputs(copies);
    inputs.insert(inputs.begin() + 4, n.has(4) ? n.value(4) : Value());
    return n.importAs("GRU", inputs);
  });
}

static void requirePlainLstm(Node &n) {
  StringRef usual[] = {"sigmoid", "tanh", "tanh"};
  bool isUsual = true;
  for (auto [given, name] : llvm::zip(n.getStrings("activations"), usual))
    isUsual &= given.equals_insensitive(name);
  if (!isUsual || n.has(3) || n.has("clip") || n.getFlag("input_forget") ||
      n.getChoice("direction", {"forward", "reverse", "bidirectional"}) !=
          "forward")
    unsupported("it is not that of a plain LSTM, which runs forward over whole "
                "sequences");
}

/// The node has no biases to compute the steps again from, so this works from
/// the gates and states that they have kept. Nor has it the peepholes, so no
/// gradient passes through those to the cell state.
static Results importLstmGradient(Node &n) {
  enum : uint8_t {
    X,
    W,
    R,
    Lengths,
    FirstHidden,
    FirstCell,
    AllHidden,
    AllCells,
    AllGates,
    AllHiddenGradient,
    LastHiddenGradient,
    LastCellGradient
  };
  enum : uint8_t { Input, Output, Forget, Candidate };
  GraphBuilder &b = n.b;
  requirePlainLstm(n);
  Array x = n.input(X, 3);
  Extent length = shapeOf(x)[0], batch = shapeOf(x)[1];
  Extent hidden = shapeOf(n.input(R, 3))[2];

  // An input without its axis of directions, or zeros if it is left out.
  auto get = [&](int64_t index, Shape shape) {
    if (!n.has(index))
      return b.splat(0, typeOf(x).withShape(shape));
    int64_t axis = std::ssize(shape) - 2;
    shape.insert(shape.begin() + axis, 1);
    return pick(n.conform(n.floats(index), shape, "an input"), axis, 0);
  };
  auto getSteps = [&](int64_t index, int64_t parts) {
    if (!n.has(index))
      reject("input {0} is missing", index);
    return get(index, {length, batch, parts * hidden});
  };
  auto getGate = [&](Array all, int64_t gate) {
    return b.sliceAxis(all, rankOf(all) - 1, gate * hidden, hidden);
  };
  auto getEarlier = [&](int64_t first, Array all) {
    Array start = insertAxis(get(first, {batch, hidden}), 0);
    return b.sliceAxis(concatenate(n, {start, all}, 0), 0, 0, length);
  };
  Array gates = getSteps(AllGates, 4), cells = getSteps(AllCells, 1);
  Array oldCells = getEarlier(FirstCell, cells);
  Array recurrence = get(R, {4 * hidden, hidden});
  Array dys = get(AllHiddenGradient, {length, batch, hidden});

  auto stepBack = [&](Array trip, ArrayRef<Value> carried) -> Results {
    Array time = b.extent(length - 1) - trip;
    auto now = [&](Array all) { return pickAt(n, n.refine(all), 0, time); };
    Array open = now(gates), squashed = tanh(now(cells));
    Array i = getGate(open, Input), o = getGate(open, Output);
    Array f = getGate(open, Forget), g = getGate(open, Candidate);
    Array dh = n.refine(b(carried[0])) + now(dys);
    Array dc = n.refine(b(carried[1])) + dh * o * (1 - square(squashed));
    Array sums = concatenate(n,
                             {dc * g * i * (1 - i), dh * squashed * o * (1 - o),
                              dc * now(oldCells) * f * (1 - f),
                              dc * i * (1 - square(g))},
                             1);
    return {b.matmul(sums, {0, 1}, recurrence, {1, 2}, {0, 2}), dc * f, sums};
  };
  Results ends = repeat(n, length,
                        {get(LastHiddenGradient, {batch, hidden}),
                         get(LastCellGradient, {batch, hidden})},
                        stepBack);

  Array sums = flip(b(ends[2])), bias = b.sum(sums, {0, 1});
  auto forWeights = [&](Array factors) {
    return b.matmul(sums, {0, 1, 2}, n.refine(factors), {0, 1, 3}, {2, 3});
  };
  auto forPeephole = [&](int64_t gate, Array seen) {
    return b.sum(getGate(sums, gate) * n.refine(seen), {0, 1});
  };
  Results results = {
      b.matmul(sums, {0, 1, 2}, get(W, {4 * hidden, shapeOf(x)[2]}), {2, 3},
               {0, 1, 3}),
      forWeights(x),
      forWeights(getEarlier(FirstHidden, getSteps(AllHidden, 1))),
      concatenate(n, {bias, bias}, 0),
      ends[0],
      ends[1],
      concatenate(n,
                  {forPeephole(Input, oldCells), forPeephole(Output, cells),
                   forPeephole(Forget, oldCells)},
                  0)};
  for (Value &result : llvm::drop_begin(results))
    result = insertAxis(b(result), 0);
  return results;
}

void onnx_import::addRecurrentGradientRules(RuleTable &table) {
  table.add("com.microsoft.GRUGrad", importGruGradient);
  table.add("com.microsoft.LSTMGrad", importLstmGradient)
      .note("Of a forward LSTM without lengths, a clip or other activations");
}
