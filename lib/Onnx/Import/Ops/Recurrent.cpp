// RNN, GRU and LSTM.

#include "Trips.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// One direction of a recurrent layer.
struct Cell {
  /// The columns of `gates` that belong to gate `index`.
  Array getGate(Array gates, int64_t index, int64_t count = 1) const {
    return n.b.sliceAxis(gates, rankOf(gates) - 1, hidden * index,
                         hidden * count);
  }
  /// What `state` adds to the gates from `first` on, with its bias.
  Array recur(Array state, int64_t first, int64_t count) const {
    Array rows = n.b.sliceAxis(recurrence, 0, hidden * first, hidden * count);
    Array sum = n.b.matmul(state, {0, 2}, rows, {1, 2}, {0, 1});
    return bias ? sum + alongAxis(n, getGate(bias, first, count), sum, 1) : sum;
  }
  /// Activation `index`, of `sum` within the node's `clip`.
  Array activate(int64_t index, Array sum) const {
    double clip = n.getFloat("clip", 0);
    return activations[index](clip > 0 ? max(min(sum, clip), -clip) : sum);
  }

  Node &n;
  Extent hidden;
  ArrayRef<Activation> activations;
  Array recurrence, bias, peepholes;
  /// Whether a step also gives what ONNX Runtime keeps for its gradient.
  bool keepsGates = false;
};

/// The hidden state, and for an LSTM the cell state. After a step, whatever is
/// kept of it follows.
using State = SmallVector<Array, 2>;

struct Layer {
  int64_t numGates, numStates;
  SmallVector<StringRef, 3> defaultActivations;
  /// `gates` is what the input at this step adds to the gates.
  State (*step)(const Cell &cell, Array gates, const State &state);
};
} // namespace

static SmallVector<Activation> getActivations(Node &n, const Layer &layer,
                                              int64_t numDirections) {
  SmallVector<StringRef> names = n.getStrings("activations");
  size_t count = layer.defaultActivations.size() * numDirections;
  if (names.empty())
    while (names.size() < count)
      names.append(layer.defaultActivations);
  if (names.size() < count)
    reject("it has {0} activations, but needs {1}", names.size(), count);

  SmallVector<double> alphas = n.getFloats("activation_alpha");
  SmallVector<double> betas = n.getFloats("activation_beta");
  ArrayRef<double> remaining[] = {alphas, betas};
  SmallVector<Activation> activations;
  for (StringRef name : names) {
    std::optional<Activation> activation = Activation::find(name);
    if (!activation)
      reject("'{0}' is not an activation", name);
    for (auto [parameter, given] : llvm::zip(activation->parameters, remaining))
      if (!given.empty())
        parameter = given.consume_front();
    activations.push_back(*activation);
  }
  return activations;
}

static State stepRnn(const Cell &cell, Array gates, const State &state) {
  return {cell.activate(0, gates + cell.recur(state[0], 0, 1))};
}

static State stepGru(const Cell &cell, Array gates, const State &state) {
  Array h = state[0];
  Array both =
      cell.activate(0, cell.getGate(gates, 0, 2) + cell.recur(h, 0, 2));
  Array update = cell.getGate(both, 0), reset = cell.getGate(both, 1);
  Array past = cell.n.getFlag("linear_before_reset")
                   ? reset * cell.recur(h, 2, 1)
                   : cell.recur(reset * h, 2, 1);
  Array candidate = cell.activate(1, cell.getGate(gates, 2) + past);
  State next = {(1 - update) * candidate + update * h};
  if (cell.keepsGates)
    next.push_back(concatenate(cell.n, {both, candidate}, 1));
  return next;
}

static State stepLstm(const Cell &cell, Array gates, const State &state) {
  enum : uint8_t { Input, Output, Forget, Candidate };
  gates = gates + cell.recur(state[0], 0, 4);
  auto open = [&](int64_t gate, Array c) {
    Array sum = cell.getGate(gates, gate);
    if (cell.peepholes)
      sum =
          sum + c * alongAxis(cell.n, cell.getGate(cell.peepholes, gate), c, 1);
    return cell.activate(0, sum);
  };
  Array input = open(Input, state[1]);
  Array forget =
      cell.n.getFlag("input_forget") ? 1 - input : open(Forget, state[1]);
  Array candidate = cell.activate(1, cell.getGate(gates, Candidate));
  Array c = forget * state[1] + input * candidate, output = open(Output, c);
  State next = {output * cell.activations[2](c), c};
  if (cell.keepsGates)
    next.append(
        {c, concatenate(cell.n, {input, output, forget, candidate}, 1)});
  return next;
}

/// Runs one direction over `gates`, which is [time, batch, gate]. Returns the
/// hidden state at every step and then what else is kept, and leaves the last
/// one in `state`.
static SmallVector<Array> runDirection(const Cell &cell, const Layer &layer,
                                       Array gates, State &state,
                                       bool backward) {
  Node &n = cell.n;
  Extent length = shapeOf(gates)[0];
  auto step = [&](Array trip, ArrayRef<Value> carried) {
    Array time = backward ? n.b.extent(length - 1) - trip : trip;
    State last = llvm::map_to_vector<2>(carried, std::ref(n.b));
    State next = layer.step(cell, pickAt(n, gates, 0, time), last);
    Array output = next[0];
    if (n.has(4)) {
      Array isLive = less(time, n.indices(4));
      isLive = alongAxis(n, isLive, less(output, output), 0);
      output = where(isLive, output, 0);
      for (auto [fresh, old] : llvm::zip(next, last))
        fresh = where(isLive, fresh, old);
    }
    next.push_back(output);
    return llvm::to_vector_of<Value>(next);
  };
  Results results = repeat(n, length, llvm::to_vector_of<Value>(state), step);
  SmallVector<Array> stacks = {n.b(results.pop_back_val())};
  for (Value kept : llvm::drop_begin(results, state.size()))
    stacks.push_back(n.b(kept));
  for (auto [last, result] : llvm::zip(state, results))
    last = n.b(result);
  return backward ? llvm::map_to_vector(stacks, flip) : stacks;
}

static Results importLayer(Node &n, const Layer &layer, bool keepsGates) {
  GraphBuilder &b = n.b;
  if (!keepsGates)
    n.keepWhole();
  StringRef direction =
      n.getChoice("direction", {"forward", "reverse", "bidirectional"});
  int64_t numDirections = direction == "bidirectional" ? 2 : 1;
  // With `layout`, the batch is the first axis of every input and output.
  int64_t batchAxis = n.getFlag("layout") ? 0 : 1;
  Array x = moveAxis(n.input(0, 3), batchAxis, 1);
  Extent hidden = shapeOf(n.input(2, 3))[2], width = hidden * layer.numGates;
  Shape stateShape = {numDirections, shapeOf(x)[1], hidden};
  SmallVector<Activation> activations = getActivations(n, layer, numDirections);
  size_t numActivations = layer.defaultActivations.size();

  SmallVector<SmallVector<Array>> stacks, lasts(layer.numStates);
  for (int64_t i : llvm::seq(numDirections)) {
    auto getWeights = [&](int64_t index, Shape shape, StringRef name) {
      shape.insert(shape.begin(), numDirections);
      return pick(n.conform(n.floats(index), shape, name), 0, i);
    };
    Cell cell{n, hidden,
              ArrayRef(activations).slice(i * numActivations, numActivations),
              getWeights(2, {width, hidden}, "R")};
    cell.keepsGates = keepsGates;
    Extent features = shapeOf(n.input(1, 3))[2];
    Array gates = b.matmul(
        n.conform(x, {shapeOf(x)[0], shapeOf(x)[1], features}, "X"), {0, 1, 3},
        getWeights(1, {width, features}, "W"), {2, 3}, {0, 1, 2});
    if (n.has(3)) {
      Array biases = getWeights(3, {2 * width}, "B");
      gates = gates + alongAxis(n, b.sliceAxis(biases, 0, 0, width), gates, 2);
      cell.bias = b.sliceAxis(biases, 0, width, width);
    }
    if (n.has(7))
      cell.peepholes = getWeights(7, {3 * hidden}, "P");

    State state;
    for (int64_t index : getRange(5, 5 + layer.numStates)) {
      n.markFiller(index);
      state.push_back(pick(
          n.has(index) ? n.conform(moveAxis(n.input(index, 3), batchAxis, 1),
                                   stateShape, "the initial state")
                       : b.splat(0, typeOf(x).withShape(stateShape)),
          0, i));
    }
    SmallVector<Array> steps =
        runDirection(cell, layer, gates, state, direction == "reverse" || i);
    stacks.resize(steps.size());
    for (auto [all, one] : llvm::zip(stacks, steps))
      all.push_back(one);
    for (auto [all, one] : llvm::zip(lasts, state))
      all.push_back(one);
  }

  Results results = {moveAxis(stack(n, stacks[0], 1), 2, 2 * batchAxis)};
  for (ArrayRef<Array> parts : lasts)
    results.push_back(stack(n, parts, 1 - batchAxis));
  for (ArrayRef<Array> parts : llvm::drop_begin(stacks))
    results.push_back(stack(n, parts, 1));
  return results;
}

template <bool KeepsGates>
static Results importGru(Node &n) {
  return importLayer(n, {3, 1, {"Sigmoid", "Tanh"}, stepGru}, KeepsGates);
}

template <bool KeepsGates>
static Results importLstm(Node &n) {
  return importLayer(n, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, stepLstm},
                     KeepsGates);
}

void onnx_import::addRecurrentRules(RuleTable &table) {
  table.add("RNN", [](Node &n) {
    return importLayer(n, {1, 1, {"Tanh"}, stepRnn}, /*keepsGates=*/false);
  });
  table.add("GRU", importGru<false>);
  table.add("LSTM", importLstm<false>);
  table.add("com.microsoft.GRUTraining", importGru<true>)
      .mayIgnore({"hidden_size", "clip", "linear_before_reset"});
  table.add("com.microsoft.LSTMTraining", importLstm<true>)
      .mayIgnore({"hidden_size", "clip", "input_forget"});
}
