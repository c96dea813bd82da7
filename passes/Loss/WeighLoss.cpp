#include "LossTerms.h"

#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/SetVector.h"

namespace headwater {
#define GEN_PASS_DECL_WEIGHLOSSPASS
#define GEN_PASS_DEF_WEIGHLOSSPASS
#include "Loss/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

using Divisors = LossTerms::Divisors;

namespace {
/// A loss as a sum of parts. Each has the terms with the same divisors.
class LossParts {
public:
  explicit LossParts(Model model);

  /// Whether each part but the first is a mean over a count.
  bool areMeans() const;
  /// Makes the model return the parts.
  void returnParts();
  /// Makes it take their sums over many batches, and return the loss.
  void returnTotal();

private:
  Array toVector(Value scalar) {
    return b.cast(b.reshape(scalar, {1}), b.getF32Type());
  }
  Array sumTerms(ArrayRef<Value> divisors);

  Model model;
  GraphBuilder b;
  Value loss;
  LossTerms terms;
  SmallVector<Divisors> parts = {{}};
  SetVector<Value> counts;
};
} // namespace

LossParts::LossParts(Model model)
    : model(model), b(model.getReturn()), loss(findOutput(model, "")->value),
      terms(model) {
  // The ops that this adds are dead.
  terms.getShare(loss, [&](const Divisors &divisors) {
    if (!llvm::is_contained(parts, divisors))
      parts.push_back(divisors);
    return terms.getWhole(divisors.back(), [&](Value count) {
      counts.insert(count);
      return count;
    });
  });
}

bool LossParts::areMeans() const {
  return llvm::all_of(llvm::drop_begin(parts), [&](const Divisors &divisors) {
    return divisors.size() == 1 && counts.contains(divisors[0]);
  });
}

/// The terms whose divisors are the first of these, or all, as yet undivided.
Array LossParts::sumTerms(ArrayRef<Value> divisors) {
  return toVector(terms.getShare(loss, [&](const Divisors &own) -> Value {
    bool isKept = divisors.take_front(own.size()).equals(own);
    return b.splatLike(isKept ? 1 : INFINITY, own.back());
  }));
}

void LossParts::returnParts() {
  SmallVector<Value> sums, means, weights;
  for (ArrayRef<Value> divisors : parts) {
    Array sum = sumTerms(divisors), weight = b.splatLike(1, sum);
    if (!divisors.empty())
      sum = sum - sumTerms(divisors.drop_back());
    for (Value divisor : divisors)
      weight = weight * toVector(divisor);
    sums.push_back(sum);
    means.push_back(where(equal(weight, 0), sum, sum / weight));
    weights.push_back(weight);
  }
  for (Value count : counts)
    sums.push_back(toVector(count));

  Value weight = counts.size() == 1 ? counts.front()
                 : counts.empty()   ? Value(b.extent(1))
                                    : Value(b.extent(terms.getRows()));
  SmallVector<Model::Result> results = {
      {std::string(kLossOutput), b.reshape(toVector(loss), {})},
      {std::string(kLossWeightOutput), b.reshape(toVector(weight), {})},
      {std::string(kLossPartsOutput), b.concat(means, 0)},
      {std::string(kLossCountsOutput), b.concat(weights, 0)}};
  if (!areMeans())
    results.push_back({std::string(kLossSums), b.concat(sums, 0)});
  model.setResults(results);
}

void LossParts::returnTotal() {
  auto type =
      ArrayType::get({std::ssize(parts) + std::ssize(counts)}, b.getF32Type());
  Value sums = model.addArguments({{std::string(kLossSums), type}})[0];
  auto getSum = [&](int64_t place) { return b.sliceAxis(sums, 0, place, 1); };
  auto getTotal = [&](Value count) -> Value {
    return getSum(std::ssize(parts) +
                  (llvm::find(counts, count) - counts.begin()));
  };
  Array total;
  for (int64_t place : llvm::seq(std::ssize(parts))) {
    Array part = getSum(place);
    // A condition that fails hides the 0 / 0 that it guards against.
    for (Value divisor : llvm::reverse(parts[place])) {
      Array whole = toVector(terms.getWhole(divisor, getTotal));
      part = where(equal(whole, INFINITY), 0, part / whole);
    }
    total = total ? total + part : part;
  }
  model.setResults({{std::string(kLossOutput), b.reshape(total, {})}});
}

namespace {
struct WeighLoss : headwater::impl::WeighLossPassBase<WeighLoss> {
  void runOnOperation() override {
    Model model = Model::get(getOperation());
    FailureOr<Model::Result> loss = findOutput(model, "");
    if (failed(loss))
      return signalPassFailure();
    // A later pass reports the node that gives a value of unknown type.
    if (!isa<ArrayType>(loss->value.getType()))
      return;
    LossParts parts(model);
    if (!parts.areMeans()) {
      Model total(model.getFunction().clone());
      total.getFunction().setName(kTotalEntry);
      getOperation().push_back(total.getFunction());
      LossParts(total).returnTotal();
    }
    parts.returnParts();
  }
};
} // namespace
