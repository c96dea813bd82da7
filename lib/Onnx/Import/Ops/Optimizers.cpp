// The ops that update weights and sum their gradients: ONNX's and ONNX
// Runtime's.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// What a node that works in place gives. A broadcast flag would be folded, and
/// leave the node without a use.
static Array getDoneFlag(GraphBuilder &b) {
  return b.constant(
      DenseElementsAttr::get(RankedTensorType::get(1, b.getI1Type()), true));
}

/// The node writes to its first input, so export keeps it. In Headwater's own
/// artifacts that input may be a running statistic.
static Results importAccumulator(Node &n) {
  n.keepWhole();
  Array buffer = n.floats(0);
  Array value = n.broadcastTo(castLike(n.floats(1), buffer), shapeOf(buffer));
  Array sum = buffer + value;
  if (n.has(2))
    sum = where(n.b.cast(n.scalar(2), n.b.getI1Type()), value, sum);
  n.markUpdate(0, sum);
  return {getDoneFlag(n.b), sum};
}

namespace {
/// What an optimizer's rule for one weight is given.
struct Step {
  Node &n;
  Array rate, count, weight, gradient;
  SmallVector<Array, 2> state;
};
} // namespace

/// After the rate and the count of steps, the inputs are all the weights, all
/// the gradients, and all of each kind of state. The outputs lack the
/// gradients.
template <int64_t NumStates, SmallVector<Array, 3> (*Update)(const Step &)>
static Results optimizer(Node &n) {
  n.keepWhole();
  int64_t numWeights = (n.getNumInputs() - 2) / (NumStates + 2);
  if (numWeights < 1 || numWeights * (NumStates + 2) != n.getNumInputs() - 2)
    reject("its {0} inputs do not make whole groups", n.getNumInputs());
  Results results(numWeights * (NumStates + 1));
  for (int64_t i : llvm::seq(numWeights)) {
    SmallVector<Array> group;
    for (int64_t kind : llvm::seq(NumStates + 2))
      group.push_back(n.floats(2 + kind * numWeights + i));
    group = n.broadcast(group);
    Array weight = group[0];
    Step step{n,
              castLike(n.scalar(0), weight),
              castLike(n.scalar(1), weight),
              weight,
              group[1] + n.getFloat("norm_coefficient", 0) * weight,
              {group.begin() + 2, group.end()}};
    for (auto [kind, value] : llvm::enumerate(Update(step)))
      results[kind * numWeights + i] = value;
  }
  return results;
}

static SmallVector<Array, 3> adagrad(const Step &s) {
  Array rate = s.rate / (1 + s.count * s.n.getFloat("decay_factor", 0));
  Array squares = s.state[0] + square(s.gradient);
  return {s.weight - rate * s.gradient /
                         (sqrt(squares) + s.n.getFloat("epsilon", 1e-6)),
          squares};
}

static SmallVector<Array, 3> momentum(const Step &s) {
  double alpha = s.n.getFloat("alpha");
  Array velocity =
      alpha * s.state[0] +
      where(less(0, s.count), s.n.getFloat("beta") * s.gradient, s.gradient);
  bool looksAhead =
      s.n.getChoice("mode", {"standard", "nesterov"}) == "nesterov";
  return {s.weight -
              s.rate * (looksAhead ? s.gradient + alpha * velocity : velocity),
          velocity};
}

static SmallVector<Array, 3> adam(const Step &s) {
  double alpha = s.n.getFloat("alpha", 0.9), beta = s.n.getFloat("beta", 0.999);
  Array mean = alpha * s.state[0] + (1 - alpha) * s.gradient;
  Array squares = beta * s.state[1] + (1 - beta) * square(s.gradient);
  Array rate =
      s.rate * where(less(0, s.count),
                     sqrt(1 - pow(beta, s.count)) / (1 - pow(alpha, s.count)),
                     1);
  Array weight =
      s.weight - rate * mean / (sqrt(squares) + s.n.getFloat("epsilon", 1e-6));
  return {(1 - s.n.getFloat("norm_coefficient_post", 0)) * weight, mean,
          squares};
}

static SmallVector<Array, 3> sgd(const Step &s) {
  return {s.weight - s.rate * s.gradient};
}

/// Mode 0 is PyTorch's update, and mode 1 that of the transformers library.
static SmallVector<Array, 3> adamW(const Step &s) {
  double alpha = s.n.getFloat("alpha", 0.9), beta = s.n.getFloat("beta", 0.999),
         epsilon = s.n.getFloat("epsilon", 1e-8);
  Array mean = alpha * s.state[0] + (1 - alpha) * s.gradient;
  Array squares = beta * s.state[1] + (1 - beta) * square(s.gradient);
  Array rate = s.rate, correction = s.n.b.splatLike(1, rate);
  if (s.n.getFlag("correct_bias", true)) {
    rate = rate / (1 - pow(alpha, s.count));
    correction = sqrt(1 - pow(beta, s.count));
  }
  Array kept = 1 - s.rate * s.n.getFloat("weight_decay", 1e-2);
  Array weight = s.n.getFlag("adam_mode")
                     ? kept * (s.weight - rate * correction * mean /
                                              (sqrt(squares) + epsilon))
                     : kept * s.weight -
                           rate * mean / (sqrt(squares) / correction + epsilon);
  return {weight, mean, squares};
}

/// ONNX Runtime's optimizers take the rate, the count of steps if they have
/// state, sequences of weights, gradients and each kind of state, and whether
/// to update. They give that flag, and the sequences but for the gradients.
template <int64_t NumStates, SmallVector<Array, 3> (*Update)(const Step &)>
static Results sequenceOptimizer(Node &n) {
  GraphBuilder &b = n.b;
  // Export must keep the node, since it also writes to its inputs.
  if (!n.mustUnroll() || !n.wants(1))
    return n.leaveOpaque("it updates weights in place; train from its folder",
                         ArrayType::get({1}, b.getI1Type()));
  constexpr int64_t first = NumStates ? 2 : 1, signal = first + NumStates + 2;
  SmallVector<Results> given, updated(NumStates + 1);
  for (int64_t index : llvm::seq(first, signal)) {
    given.push_back(n.getSequence(index));
    if (given.back().size() != given.front().size())
      reject("its sequences differ in length");
  }
  Array isDue = n.has(signal) ? b.cast(n.scalar(signal), b.getI1Type())
                              : b.reshape(getDoneFlag(b), {});
  for (auto [i, weight] : llvm::enumerate(given.front())) {
    SmallVector<Array> old;
    for (const Results &sequence : given)
      old.push_back(n.conform(castLike(b(sequence[i]), weight), shapeOf(weight),
                              "a gradient or a moment"));
    Step step{n,
              castLike(n.scalar(0), weight),
              castLike(n.scalar(first - 1), weight),
              old[0],
              old[1],
              {old.begin() + 2, old.end()}};
    old.erase(old.begin() + 1);
    for (auto [kind, value] : llvm::enumerate(Update(step)))
      updated[kind].push_back(where(isDue, value, old[kind]));
  }
  Results results = {b.reshape(isDue, {1})};
  for (const Results &sequence : updated)
    results.push_back(n.makeSequence(
        sequence, elementTypeOf(sequence.empty() ? n.input(0) : sequence[0])));
  return results;
}

void onnx_import::addOptimizerRules(RuleTable &table) {
  table.add("ai.onnx.preview.training.Adagrad", optimizer<1, adagrad>);
  table.add("ai.onnx.preview.training.Momentum", optimizer<1, momentum>);
  table.add("ai.onnx.preview.training.Adam", optimizer<2, adam>);

  table.add("com.microsoft.InPlaceAccumulatorV2", importAccumulator);
  StringRef inPlace = "Runs if the new weights are an output; export keeps the "
                      "node, and `train` takes its settings";
  table.add("com.microsoft.AdamWOptimizer", sequenceOptimizer<2, adamW>)
      .flat()
      .note(inPlace);
  table.add("com.microsoft.SGDOptimizerV2", sequenceOptimizer<0, sgd>)
      .flat()
      .note(inPlace);
}
