// The losses over classes.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// What both losses make of their inputs: scores [N, C, ...], labels [N, ...]
/// and a weight for each class.
class ClassLoss {
public:
  ClassLoss(Node &n, std::optional<int64_t> ignored);

  /// Weighs and reduces the loss of each row, which is 0 if it is ignored.
  Array finish(Array rows);

  /// The classes are the last axis.
  Array scores;
  Array labels, isCounted;

private:
  Node &n;
};
} // namespace

ClassLoss::ClassLoss(Node &n, std::optional<int64_t> ignored) : n(n) {
  n.floats(0);
  scores = n.inputOfRankAtLeast(0, 2);
  scores = moveAxis(scores, 1, rankOf(scores) - 1);
  labels = n.conform(n.indices(1), shapeOf(scores).drop_back(), "the labels");
  if (ignored)
    isCounted = ~equal(labels, n.b.extent(*ignored));
}

Array ClassLoss::finish(Array rows) {
  GraphBuilder &b = n.b;
  Array weights;
  if (n.has(2)) {
    n.markBuffer(2);
    Array table = n.conform(castLike(n.floats(2), rows), shapeOf(scores).back(),
                            "the class weights");
    weights = b.take(table, labels, 0, Bounds::Skip);
    if (isCounted)
      weights = where(isCounted, weights, 0);
    rows = rows * weights;
  }
  StringRef reduction = n.getChoice("reduction", {"mean", "sum", "none"});
  if (reduction == "none")
    return rows;
  Array total = b.sumAll(widen(rows));
  if (reduction == "sum")
    return castLike(total, rows);
  Array count = weights || isCounted
                    ? b.sumAll(castLike(weights ? weights : isCounted, total))
                    : spread(typeOf(rows).getNumElements(), total);
  return castLike(total / count, rows);
}

/// ONNX Runtime's own ops take the ignored label as an input.
static std::optional<int64_t> getIgnoredLabel(Node &n) {
  if (n.has(3))
    return n.getConstant(3);
  return n.has("ignore_index") ? std::optional(n.getInt("ignore_index"))
                               : std::nullopt;
}

static Results importCrossEntropy(Node &n) {
  std::optional<int64_t> ignored = getIgnoredLabel(n);
  ClassLoss loss(n, ignored);
  Type type = n.getType("output_type", elementTypeOf(loss.scores));
  Array rows =
      n.b.crossEntropy(n.b.cast(loss.scores, type), loss.labels, ignored);
  return {loss.finish(rows),
          softmax(n.b.cast(n.input(0), type), 1, /*log=*/true)};
}

static Array importNegativeLogLikelihood(Node &n) {
  ClassLoss loss(n, getIgnoredLabel(n));
  Axes rows = getAxes(rankOf(loss.labels)), inputAxes = rows;
  inputAxes.push_back(-1);
  // A negative label is a fault, and does not count from the end.
  Array labels =
      where(less(loss.labels, 0),
            loss.labels - n.b.extent(shapeOf(loss.scores).back()), loss.labels);
  if (loss.isCounted)
    labels = where(loss.isCounted, labels, 0);
  Array picked = -n.b.gather(loss.scores, labels, inputAxes, rows);
  return loss.finish(loss.isCounted ? where(loss.isCounted, picked, 0)
                                    : picked);
}

void onnx_import::addLossRules(RuleTable &table) {
  table.add("SoftmaxCrossEntropyLoss", importCrossEntropy);
  table.add("NegativeLogLikelihoodLoss", importNegativeLogLikelihood);
  table.add("com.microsoft.SoftmaxCrossEntropyLossInternal", importCrossEntropy)
      .mayIgnore({"ignore_index"});
  table
      .add("com.microsoft.NegativeLogLikelihoodLossInternal",
           importNegativeLogLikelihood)
      .mayIgnore({"ignore_index"});
}
